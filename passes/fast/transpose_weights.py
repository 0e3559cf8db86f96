"""Store the weights of linear layers in transposed memory order, which speeds up the matrix product.

    before:  self.fc(x)      with weight.stride() == (384, 1)
    after:   self.fc(x)      with weight.stride() == (1, 384)

The matrix product can then pack the weight without transposing it. Small and tied weights are skipped. So are layers
whose output features are a multiple of 512, since their rows would compete for the same cache lines and run slower.
"""

import torch

from unjit.passes.context import Context
from unjit.passes.ir import Attribute, Method

_SMALLEST = 2**14  # elements


def transpose_weights(method: Method, context: Context) -> int:
    transposed = 0
    for op in method.walk("aten::linear"):
        weight = op.args["weight"]
        if isinstance(weight, Attribute) and _pays(weight.value) and _is_only_multiplied(weight, context):
            weight.value = weight.value.detach().t().contiguous().t().requires_grad_(weight.value.requires_grad)
            transposed += 1
    return transposed


def _pays(weight: torch.Tensor) -> bool:
    is_plain = weight.dtype == torch.float32 and weight.layout == torch.strided and weight.dim() == 2
    return is_plain and weight.is_contiguous() and weight.numel() >= _SMALLEST and weight.size(0) % 512 != 0


def _is_only_multiplied(weight: Attribute, context: Context) -> bool:
    if context.effects.is_written(weight) or context.effects.is_tied(weight):
        return False
    return all(getattr(reader, "kind", None) == "aten::linear" for reader in context.consumers_of(weight))
