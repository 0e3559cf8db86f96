"""Turn a TorchScript file back into readable, verified Python."""

from unjit.converter.api.checking import check
from unjit.converter.api.conversion import convert
from unjit.converter.api.inspection import inspect
from unjit.converter.errors import InputError, MismatchError, TargetError, UnjitError, UnsupportedError
from unjit.converter.results import Conversion, Fault, Inspection, LayerError, ModuleSummary, Options, Verdict
from unjit.converter.targets.results import Defaults, Nnapi, Port, TargetResult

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
