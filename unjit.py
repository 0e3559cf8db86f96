"""Turn a TorchScript file back into readable, verified Python."""

from converter.checking import check
from converter.conversion import convert
from converter.errors import InputError, MismatchError, TargetError, UnjitError, UnsupportedError
from converter.inspection import inspect
from converter.results import Conversion, Fault, Inspection, LayerError, ModuleSummary, Options, Verdict
from converter.targets.results import Defaults, Nnapi, Port, TargetResult

__all__ = [
    "Conversion",
    "Defaults",
    "Fault",
    "InputError",
    "Inspection",
    "LayerError",
    "MismatchError",
    "ModuleSummary",
    "Nnapi",
    "Options",
    "Port",
    "TargetError",
    "TargetResult",
    "UnjitError",
    "UnsupportedError",
    "Verdict",
    "check",
    "convert",
    "inspect",
]
