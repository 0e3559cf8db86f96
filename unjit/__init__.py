"""Turn a model into readable, verified Python, and into files for ONNX and the edge runtimes."""

import importlib
from typing import TYPE_CHECKING, Any

from unjit.converter.errors import InputError, MismatchError, TargetError, UnjitError, UnsupportedError
from unjit.converter.results import Conversion, Export, Fault, Inspection, LayerError, ModuleSummary, Options, Verdict
from unjit.converter.targets.results import Calibration, Defaults, Ends, Image, Nnapi, Port, TargetResult

if TYPE_CHECKING:
    from unjit.converter.api.checking import check
    from unjit.converter.api.conversion import convert
    from unjit.converter.api.exporting import export
    from unjit.converter.api.inspection import inspect
    from unjit.converter.api.recording import record
    from unjit.converter.api.saving import save_weights

__all__ = [
    "Calibration",
    "Conversion",
    "Defaults",
    "Ends",
    "Export",
    "Fault",
    "Image",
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
    "export",
    "inspect",
    "record",
    "save_weights",
]
_OPERATIONS = {
    "check": "checking",
    "convert": "conversion",
    "export": "exporting",
    "inspect": "inspection",
    "record": "recording",
    "save_weights": "saving",
}


def __getattr__(name: str) -> Any:
    """The operations import torch, which takes seconds, and the command's `--help` lies below this module too."""
    if name not in _OPERATIONS:
        raise AttributeError(f"module 'unjit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"unjit.converter.api.{_OPERATIONS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
