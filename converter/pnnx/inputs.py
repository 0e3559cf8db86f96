"""From pnnx's flat lists of tensors to calls of the model, and to the Python that draws them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from unjit.converter import limits
from unjit.converter.errors import InputError
from unjit.converter.inputs.calls import Example, as_the_model_takes
from unjit.converter.inputs.files import read_array
from unjit.converter.inputs.specs import SHORT_NAMES, TensorSpec
from unjit.converter.inputs.values import make_tensor
from unjit.converter.pnnx.request import Inputs, Request, Shape
from unjit.converter.sources.interface import Source
from unjit.converter.values import Call
from unjit.converter.verify.plan import accepted_call
from unjit.converter.wording import counted

_DTYPES = {name: dtype for dtype, name in SHORT_NAMES.items()}
_USE_CONVERT = "For arguments other than tensors, use unjit convert with --input or --example."


class GivenCalls:
    """`specs` is the first call with a `TensorSpec` for each tensor.

    `examples` are arguments that the source accepts.
    """

    def __init__(self, source: Source, request: Request) -> None:
        if "forward" not in source.methods:
            raise InputError(f"{source.path} has no forward method", "Use unjit convert, which takes any method.")
        self._source = source
        self.examples: list[tuple[Any, ...]] = []
        self.specs = self._add(request.first)
        if request.second:
            self._add(request.second)
        if not any(isinstance(item, Path) for item in (request.first.items if request.first else ())):
            # What test_inference draws is never negative, and would not tell a ReLU from no layer at all.
            generator = torch.Generator().manual_seed(0)
            signed = _call(self.specs, lambda spec: make_tensor(spec, generator))
            with suppress(InputError):
                self._accept(Example(signed, "signed values"))

    def _accept(self, example: Example) -> None:
        self.examples.append(accepted_call(self._source, example).args)

    def _add(self, inputs: Inputs | None) -> tuple[Any, ...]:
        args = self._arranged(inputs) if inputs else self._recorded()
        specs = pytree.tree_map_only(Tensor, lambda tensor: TensorSpec(tuple(tensor.shape), tensor.dtype), args)
        origin = inputs.argument if inputs else "its recorded shapes"
        if any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(args)):
            self._accept(Example(Call("forward", args), f"the input from {origin}"))
            return specs
        generator = torch.Generator().manual_seed(0)
        drawn = _call(specs, lambda spec: _draw(spec, generator))
        # Drawn integers reach 9, which is too far for a small embedding.
        tame = _call(specs, lambda s: make_tensor(s, generator) if s.is_integral else _draw(s, generator))
        self._accept(Example(drawn, f"the input made from {origin}", tame))
        return specs

    def _recorded(self) -> tuple[Any, ...]:
        signature = self._source.methods["forward"]
        if signature.required and "forward" not in self._source.recorded_inputs:
            shapes = ",".join(["[1,3,224,224]"] * len(signature.required))
            raise InputError(
                f"{self._source.path} does not record the shapes of its inputs, and verifying needs them",
                f"Its signature is {signature}",
                f"Give one shape per tensor, with your own sizes: inputshape={shapes}",
            )
        return self._source.recorded_inputs.get("forward", ())

    def _arranged(self, inputs: Inputs) -> tuple[Any, ...]:
        """The tensors in the tuples and lists that the model takes."""
        recorded = self._source.recorded_inputs.get("forward", ())
        known, structure = pytree.tree_flatten(recorded)
        if len(known) == len(inputs.items) and all(isinstance(leaf, TensorSpec) for leaf in known):
            return pytree.tree_unflatten(map(self._tensor, inputs.items, known), structure)
        signature = self._source.methods["forward"]
        left = [self._tensor(item, None) for item in inputs.items]
        types = [ast.parse(parameter.type, mode="eval").body for parameter in signature.parameters]
        spare = len(left) - sum(map(_least_tensors, types[: len(signature.required)]))
        args = []
        for index, type in enumerate(types):
            if spare >= 0 and (left or index < len(signature.required)):
                args.append(_take(type, left, spare))
        if left or spare < 0:
            advice = f"It was traced with {counted(len(known), 'tensor')}." if known else _USE_CONVERT
            raise InputError(
                f"{inputs.argument} gives {counted(len(inputs.items), 'tensor')}, which does not fit {signature}",
                advice,
            )
        return tuple(args)

    def _tensor(self, item: Shape | Path, recorded: TensorSpec | None) -> Tensor | TensorSpec:
        if isinstance(item, Path):
            return as_the_model_takes(read_array(item).contiguous(), self._source, recorded)
        return TensorSpec(item.sizes, _DTYPES.get(item.suffix, recorded.dtype if recorded else torch.float32))


def _parts(type: ast.expr) -> tuple[str, list[ast.expr]]:
    if not isinstance(type, ast.Subscript):
        return ast.unparse(type), []
    return ast.unparse(type.value), type.slice.elts if isinstance(type.slice, ast.Tuple) else [type.slice]


def _least_tensors(type: ast.expr) -> int:
    name, items = _parts(type)
    return sum(map(_least_tensors, items)) if name == "Tuple" else 1


def _take(type: ast.expr, left: list[Any], spare: int) -> Any:
    """Remove one argument's tensors from `left`. A list takes all that no other argument needs."""
    name, items = _parts(type)
    if name == "Tuple":
        return tuple(_take(item, left, spare) for item in items)
    if ast.unparse(type) not in ("Tensor", "Optional[Tensor]", "List[Tensor]"):
        raise InputError(
            f"inputshape= and input= can give only tensors, but the model takes {ast.unparse(type)}", _USE_CONVERT
        )
    count = 1 + spare * (name == "List")
    if len(left) < count:
        raise InputError("cannot tell how to divide the given tensors among the model's list arguments", _USE_CONVERT)
    taken = [left.pop(0) for _ in range(count)]
    return taken if name == "List" else taken[0]


def _call(specs: tuple[Any, ...], make: Callable[[TensorSpec], Tensor]) -> Call:
    return Call("forward", pytree.tree_map_only(TensorSpec, make, specs))


def _integer_bound(spec: TensorSpec) -> int:
    return 2 if spec.dtype == torch.bool else 10


def _draw(spec: TensorSpec, generator: torch.Generator) -> Tensor:
    size = spec.dtype.itemsize
    for length in spec.shape:
        size *= max(length, 1)
    limits.require_memory(size, f"the input {spec}", limits.INPUT_COPIES)
    if spec.is_integral:
        return torch.randint(_integer_bound(spec), spec.shape, dtype=spec.dtype, generator=generator)
    return torch.rand(spec.shape, dtype=spec.dtype, generator=generator)


def flattened(specs: tuple[Any, ...]) -> list[TensorSpec]:
    return [leaf for leaf in pytree.tree_leaves(specs) if isinstance(leaf, TensorSpec)]


def drawing_lines(specs: Sequence[TensorSpec]) -> Iterator[str]:
    """Python that makes `in0`, `in1` and so on, with the values that `_draw` gives."""
    yield "torch.manual_seed(0)"
    for index, spec in enumerate(specs):
        dtype = f", dtype={spec.dtype}" * (spec.dtype != torch.float32)
        if spec.is_integral:
            yield f"in{index} = torch.randint({_integer_bound(spec)}, {spec.shape}{dtype})"
        else:
            yield f"in{index} = torch.rand({', '.join(map(str, spec.shape)) or '()'}{dtype})"


class _Code(str):
    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def arranged_in_python(specs: tuple[Any, ...], pattern: str) -> str:
    """The tuple of arguments, with `pattern` and its number in the place of each tensor."""
    names = (_Code(pattern.format(index)) for index in range(len(flattened(specs))))
    return repr(pytree.tree_map_only(TensorSpec, lambda _: next(names), specs))
