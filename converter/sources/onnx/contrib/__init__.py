"""The ops that onnxruntime's optimiser and quantizer leave in a file, each defined by standard ones.

Most are of the domain com.microsoft. onnxruntime has put a few into ONNX's own, and some of ONNX's integer ops are here
because they read like onnxruntime's.
"""

from unjit.converter.sources.onnx.contrib import attention, fused, integers
from unjit.converter.sources.onnx.contrib.standard import Definition

DEFINITIONS: dict[str, Definition] = {**attention.DEFINITIONS, **fused.DEFINITIONS, **integers.DEFINITIONS}
_IN_OWN_DOMAIN = {"LayerNormalization", "SimplifiedLayerNormalization", "ConvInteger", "QLinearConv", "QLinearMatMul"}


def definition_of(domain: str, op_type: str) -> Definition | None:
    is_known = domain == "com.microsoft" or (domain in ("", "ai.onnx") and op_type in _IN_OWN_DOMAIN)
    return DEFINITIONS.get(op_type) if is_known else None
