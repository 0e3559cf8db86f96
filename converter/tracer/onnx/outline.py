"""Cut the flat method into one method for each call of a module."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from itertools import groupby

from converter.tracer.onnx.placement import module_at
from converter.tracer.onnx.terms import Path
from passes.ir import Block, Method, Module, Op, Value, leaves


def outline(block: Block, module: Module, path: Path, paths: Mapping[Op, Path], called: Container[Path]) -> None:
    """Replace each run of ops from one submodule by a call. The block belongs to `module`, which is at `path`."""

    def callee(op: Op) -> Path | None:
        own = paths[op]
        return next((own[:end] for end in range(len(path) + 1, len(own) + 1) if own[:end] in called), None)

    for inner, run in [(inner, list(run)) for inner, run in groupby(block.ops, callee)]:
        if inner is None:
            for nested in (nested for op in run for nested in op.blocks):
                outline(nested, module, path, paths, called)
        else:
            child = module_at(module, inner[len(path) :])
            outline(_extract(run, child).body, child, inner, paths, called)


def _extract(run: list[Op], module: Module) -> Method:
    method = Method(module.free_name("forward"), module)
    module.methods[method.name] = method
    inside = [part for op in run for part in _parts(op)]
    members = set(inside)
    read = (
        leaf for part in inside for leaf in leaves(part.results if isinstance(part, Block) else tuple(part.operands))
    )
    inputs = dict.fromkeys(leaf for leaf in read if isinstance(leaf, Value) and leaf.origin not in members)
    outputs = [result for op in run for result in op.results if not members.issuperset(result.users)]
    args = {f"_{index}": value for index, value in enumerate(sorted(inputs, key=_is_secondary))}
    call = Op("prim::Call", args, [value.type for value in outputs], callee=method).insert_before(run[0])
    for keyword, value in args.items():
        param = method.add_param(value.type, keyword)
        param.name = value.name
        value.replace_with(param, members.__contains__)
    for value, result in zip(outputs, call.results, strict=True):
        value.replace_with(result, lambda user: user not in members)
    for op in run:
        method.body.append(op.detach())
    method.body.results = outputs
    method.result_types = [value.type for value in outputs]
    return method


def _parts(op: Op) -> Iterator[Op | Block]:
    yield op
    for block in op.blocks:
        for inner in block.ops:
            yield from _parts(inner)
        yield block


def _is_secondary(value: Value) -> tuple[bool, bool]:
    return value.type.name != "Tensor", "mask" in (value.name or "")
