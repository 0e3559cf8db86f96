"""Join operators that LiteRT has as one: a layer and its activation, and a float operator between two roundings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from unjit.converter.targets.litert.operands import Operand, Operator, Quantizer
from unjit.converter.targets.writer import with_one_open
from unjit.passes.ir.sizes import example, is_free, product_of
from unjit.passes.small.grids import Grid

_ACTIVATIONS = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# These ops only move their first input, which has the same scale and zero point as their result.
_MOVES: tuple[str, ...] = (
    "RESHAPE",
    "TRANSPOSE",
    "PAD",
    "MIRROR_PAD",
    "SLICE",
    "STRIDED_SLICE",
    "MAX_POOL_2D",
    "DEPTH_TO_SPACE",
)
_MOVES += ("RESIZE_NEAREST_NEIGHBOR",)
_AVERAGES = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_RESCALING = ("ADD", "SUB", "MUL", "MEAN", "HARD_SWISH", "LEAKY_RELU", "RELU", "RELU6")
_SMALL = 2**17  # a tensor with up to this many elements is cheap to process in float
_FIXED = {"LOGISTIC": Quantizer((1 / 256,), (-128,)), "TANH": Quantizer((1 / 128,), (0,))}


def with_fused_activations(operators: Sequence[Operator], outputs: Sequence[Operand]) -> list[Operator]:
    uses = Counter([*outputs, *(x for operator in operators for x in operator.inputs)])
    result: list[Operator] = []
    # Maps the (possibly reshaped) result of a fusable operator to two indices: that operator's, and its producer's.
    places: dict[Operand, tuple[int, int]] = {}
    for operator in operators:
        found = places.get(operator.inputs[0]) if uses[operator.inputs[0]] == 1 else None
        if found and operator.kind in _ACTIVATIONS:
            table, fields = result[found[0]].options  # type: ignore[misc]
            fields = fields | {"fusedActivationFunction": _ACTIVATIONS[operator.kind]}
            result[found[0]] = result[found[0]]._replace(options=(table, fields))
            result[found[1]] = result[found[1]]._replace(output=operator.output)
            continue
        if operator.kind in (*_LAYERS, "ADD") or (found and operator.kind in ("RESHAPE", "TRANSPOSE")):
            places[operator.output] = found[0] if found and operator.kind in _MOVES else len(result), len(result)
        result.append(operator)
    return result


class Integers:
    """Runs an operator on integers if all its inputs come from a DEQUANTIZE and a QUANTIZE follows it.

    The float operators stay in the list, for whatever else reads them.
    """

    def __init__(self, operators: Sequence[Operator], outputs: Sequence[Operand]) -> None:
        self.operators: list[Operator] = []
        self._producers: dict[Operand, Operator] = {}
        self._made: dict[Operand, Operand | None] = {}
        same: dict[Operand, Operand] = {}
        for operator in operators:
            operator = operator._replace(inputs=[same.get(x, x) for x in operator.inputs])
            is_free_output = operator.output in outputs and is_free(with_one_open(operator.output.shape))
            if (
                operator.kind == "QUANTIZE"
                and not is_free_output
                and (found := self._rounded(operator.inputs[0], operator.output))
            ):
                same[operator.output] = found
                if operator.output in outputs:
                    shape = Operand((len(found.shape),), torch.int32, torch.tensor(with_one_open(found.shape)).int())
                    self.operators.append(Operator("RESHAPE", [found, shape], operator.output, None))
            else:
                self._producers[operator.output] = operator
                self.operators.append(operator)

    def _add(self, like: Operator, inputs: Sequence[Operand], kind: Operand) -> Operand:
        output = replace(kind, shape=like.output.shape, data=None)
        self.operators.append(like._replace(inputs=[*inputs, *like.inputs[len(inputs) :]], output=output))
        return output

    def _behind(self, x: Operand) -> Operand | None:
        """The integers that a float operand stands for."""
        if x not in self._made:
            self._made[x], operator = None, self._producers.get(x)
            if operator and operator.kind == "DEQUANTIZE" and operator.inputs[0].quantizer:
                self._made[x] = operator.inputs[0]
            elif operator and operator.kind in _MOVES and (inner := self._behind(operator.inputs[0])):
                self._made[x] = self._add(operator, [inner], inner) if inner.data is None else None
        return self._made[x]

    def _requantized(self, x: Operand, wanted: Operand) -> Operand:
        if (x.quantizer, x.dtype) == (wanted.quantizer, wanted.dtype):
            return x
        return self._add(Operator("QUANTIZE", [], x, None), [x], wanted)

    def _rounded(self, x: Operand, wanted: Operand) -> Operand | None:
        if found := self._behind(x):
            return self._requantized(found, wanted)
        if (operator := self._producers.get(x)) is None or wanted.dtype != torch.int8:
            return None
        kind = operator.kind
        if kind in _MOVES:
            inner = self._rounded(operator.inputs[0], wanted)
            return inner and self._add(operator, [inner], inner)
        given = [self._behind(each) for each in operator.inputs if each.dtype == torch.float32]
        if kind in (*_LAYERS, "TRANSPOSE_CONV"):
            return self._layer(operator, wanted) if all(given[:2]) else None
        operands = list(filter(None, given))
        if not operands or len(operands) < len(given) or any(each.data is not None for each in operands):
            return None
        if kind == "CONCATENATION":
            return self._add(operator, [self._requantized(each, wanted) for each in operands], wanted)
        if (
            kind == "MEAN"
            and example(product_of(operands[0].shape)) <= _SMALL
            and operands[0].quantizer != wanted.quantizer
        ):
            return None  # NNAPI has it only without a change of scale
        if kind in _RESCALING or (kind in _FIXED and _FIXED[kind] == wanted.quantizer):
            return self._add(operator, operands, wanted)
        is_average = kind in _AVERAGES and operands[0].quantizer == wanted.quantizer
        return self._add(operator, operands, wanted) if is_average else None

    def _layer(self, operator: Operator, wanted: Operand) -> Operand | None:
        *inputs, bias = operator.inputs
        data = 2 * (operator.kind == "TRANSPOSE_CONV")
        x, stored = self._behind(inputs[data]), self._behind(inputs[1])
        if not (x and x.quantizer and stored and stored.weight and bias.data is not None):
            return None
        weight, steps = stored.weight.with_bias(bias.data, Grid(x.quantizer.scales[0], 0, torch.int8))
        scales = (weight.scales * x.quantizer.scales[0]).tolist()
        inputs[data], inputs[1] = x, stored if weight is stored.weight else Operand.of(weight)
        sums = Operand(bias.shape, torch.int32, steps, Quantizer(tuple(scales), (0,) * len(scales)))
        return self._add(operator, [*inputs, sums], wanted)
