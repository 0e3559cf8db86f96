"""Cut the flat method into one method for each call of a module."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from unjit.converter.sources.flat.paths import Path, module_at
from unjit.passes.ir import Block, Method, Module, Op, Value, leaves
from unjit.passes.ir.schemas import make_op
from unjit.passes.ir.types import INT, TENSOR


@dataclass
class Outliner:
    paths: dict[Op, Path]
    called: Container[Path]
    shapes: dict[Value, tuple[int | str | None, ...]]  # of tensors
    symbols: dict[Value, str]  # of the ints that are sizes
    turns: dict[Op, dict[Path, str]] = field(default_factory=dict)  # tells two calls in a row of one module apart

    def outline(self, block: Block, module: Module, path: Path) -> None:
        """Replace each run of ops from one submodule by a call. The block belongs to `module`, which is at `path`."""
        for inner, run in self._runs(block, path):
            self._read_sizes_from(_inputs(run) if inner else block.params, run, inner or path)
        for op in reversed(list(block.walk())):
            is_size = op.kind == "aten::size.int" or (len(op.results) == 1 and op.result in self.symbols)
            if is_size and not op.blocks and not op.result.users:
                op.erase()
        for inner, run in self._runs(block, path):
            if inner is None:
                for nested in (nested for op in run for nested in op.blocks):
                    self.outline(nested, module, path)
            else:
                child = module_at(module, inner[len(path) :])
                self.outline(self._extract(run, child).body, child, inner)

    def _runs(self, block: Block, path: Path) -> list[tuple[Path | None, list[Op]]]:
        def call(op: Op) -> tuple[Path | None, str | None]:
            own, turns = self.paths[op], self.turns.get(op)
            called = self.called if turns is None else turns
            inner = next((own[:end] for end in range(len(path) + 1, len(own) + 1) if own[:end] in called), None)
            return inner, turns[inner] if inner and turns else None

        return [(inner, list(run)) for (inner, _), run in groupby(block.ops, call)]

    def _read_sizes_from(self, tensors: list[Value], run: list[Op], path: Path) -> None:
        """An exporter reads a size once for the whole model. Let a module read it from its own arguments."""
        members = {part for op in run for part in _parts(op)}
        sizes = [value for value in values_read(run) if value in self.symbols]
        for tensor in tensors:
            for axis, dim in enumerate(self.shapes.get(tensor, ())):
                if equal := [size for size in sizes if self.symbols[size] == dim]:
                    sizes = [size for size in sizes if size not in equal]
                    read = make_op("aten::size.int", tensor, axis, types=[INT]).insert_before(run[0])
                    self.paths[read], self.symbols[read.result] = path, self.symbols[equal[0]]
                    if run[0] in self.turns:
                        self.turns[read] = self.turns[run[0]]
                    for size in equal:
                        size.replace_with(read.result, members.__contains__)

    def _extract(self, run: list[Op], module: Module) -> Method:
        method = Method(module.free_name("forward"), module)
        module.methods[method.name], method.is_traced_call = method, True
        members = {part for op in run for part in _parts(op)}
        outputs = [result for op in run for result in op.results if not members.issuperset(result.users)]
        args = {f"_{index}": value for index, value in enumerate(_inputs(run))}
        call = Op("prim::Call", args, [value.type for value in outputs], callee=method).insert_before(run[0])
        for keyword, value in args.items():
            value.replace_with(self._like(value, method.add_param(value.type, keyword)), members.__contains__)
        for value, result in zip(outputs, call.results, strict=True):
            value.replace_with(self._like(value, result), lambda user: user not in members)
        for op in run:
            method.body.append(op.detach())
        method.body.results = outputs
        method.result_types = [value.type for value in outputs]
        return method

    def _like(self, old: Value, new: Value) -> Value:
        new.name, new.rank = old.name, old.rank
        if old in self.shapes:
            self.shapes[new] = self.shapes[old]
        if old in self.symbols:
            self.symbols[new] = self.symbols[old]
        return new


def _parts(op: Op) -> Iterator[Op | Block]:
    yield op
    for block in op.blocks:
        for inner in block.ops:
            yield from _parts(inner)
        yield block


def values_read(run: list[Op]) -> list[Value]:
    parts = (part for op in run for part in _parts(op))
    read = (leaf for part in parts for leaf in (leaves(part.results) if isinstance(part, Block) else part.operands))
    return list(dict.fromkeys(leaf for leaf in read if isinstance(leaf, Value)))


def _inputs(run: list[Op]) -> list[Value]:
    """In the order in which they are read, but masks after the other tensors, and numbers last."""
    members = {part for op in run for part in _parts(op)}
    inputs = [value for value in values_read(run) if value.origin not in members]
    return sorted(inputs, key=lambda value: (value.type != TENSOR, "mask" in (value.name or "")))
