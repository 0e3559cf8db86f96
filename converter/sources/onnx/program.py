"""An ONNX model, as a program in the IR: translate it flat, then recover its tree from the names."""

from __future__ import annotations

import keyword
import re

from onnx import GraphProto, ModelProto, ValueInfoProto, defs

from unjit.converter.errors import UnsupportedError
from unjit.converter.sources.flat.classes import name_classes
from unjit.converter.sources.flat.outline import Outliner
from unjit.converter.sources.flat.paths import Path, common_prefix
from unjit.converter.sources.onnx.builder import Builder
from unjit.converter.sources.onnx.graphs import UNKNOWN, Translator
from unjit.converter.sources.onnx.locality import name_masks, name_projections, repeat_shared_ops
from unjit.converter.sources.onnx.placement import Placement
from unjit.converter.sources.onnx.repeats import split_into_blocks
from unjit.converter.sources.onnx.scopes import Scopes
from unjit.converter.sources.onnx.symbols import Symbols
from unjit.converter.sources.onnx.terms import DTYPES, Term, innermost, ir_type, is_made_up, reshaped, shape_of
from unjit.passes.ir import Block, Method, Module, Op, Program
from unjit.passes.ir.types import Type

_MEANINGLESS = ("input", "StatefulPartitionedCall", "PartitionedCall", "Identity")  # the last are TensorFlow's


def read_program(model: ModelProto) -> Program:
    """Raises `UnsupportedError` with every obstacle, and `InputError` for a model that is not valid."""
    _require_known_opset(model)
    root, scopes = Module("", ""), Scopes(model.graph)
    forward = root.methods["forward"] = Method("forward", root)
    builder = Builder(forward.body, root)
    symbols = Symbols()
    translator = Translator(model, builder, scopes, symbols)
    inputs = {}
    for info, name in zip(inputs_of(model.graph), parameter_names(model.graph), strict=True):
        declared = shape_of(innermost(info.type))
        fixed = reshaped(info.type, declared and [size if isinstance(size, int) else None for size in declared])
        inputs[info.name] = Term(symbols.complete(fixed, declared), forward.add_param(ir_type(info.type), name))
        builder.note_shape(inputs[info.name])
        if inputs[info.name].element not in DTYPES:
            translator.obstacles.append((f"the type of the input {info.name}", ()))
            inputs[info.name] = UNKNOWN
    outputs = translator.main(inputs)
    if translator.obstacles:
        raise UnsupportedError.listing([(construct, _where(path, scopes)) for construct, path in translator.obstacles])
    builder.scope = ()
    _return(builder, forward, outputs, [info.name for info in model.graph.output])
    _drop_unread(forward.body)
    is_straight = not any(op.blocks or op.kind == "prim::ToList" for op in forward.walk())
    if not any(builder.scopes.values()):
        split_into_blocks(builder, scopes)
    paths: dict[Op, Path] = {}
    _complete_paths(forward.body, (), builder.scopes, paths)
    repeat_shared_ops(forward.body, paths)
    name_masks(forward.body, paths)
    Placement(root, paths, scopes).place()
    name_projections(forward.body)
    Outliner(paths, scopes.called, builder.shapes, builder.symbols).outline(forward.body, root, ())
    name_classes(root, scopes.classes)
    return Program(root, source_format="ONNX", traced=is_straight, checks_inputs=True)


def inputs_of(graph: GraphProto) -> list[ValueInfoProto]:
    """Older files list their weights as inputs too."""
    stored = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in stored]


def parameter_names(graph: GraphProto) -> list[str]:
    names: list[str] = []
    for info in inputs_of(graph):
        name = wish = _identifier(info.name) or "x"
        while name in names:
            name = f"{wish}{len(names) + 1}" if name == wish else f"{name}_"
        names.append(name)
    return names


def _identifier(name: str) -> str | None:
    """None for what an exporter made up, such as `onnx::Add_0` or `191`."""
    word = re.sub(r"\W+", "_", re.sub(r"(^\w+)[.:]\d+$", r"\1", name), flags=re.ASCII).strip("_")
    if "::" in name or name.startswith("/") or not word.isidentifier() or word in _MEANINGLESS:
        return None
    return word + "_" * (keyword.iskeyword(word) or word == "self")


def _require_known_opset(model: ModelProto) -> None:
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version > defs.onnx_opset_version():
            raise UnsupportedError(
                f"the model has opset {opset.version}, but the installed onnx package "
                f"supports only opsets up to {defs.onnx_opset_version()}",
                "Upgrade it: pip install -U onnx",
            )


def _where(path: Path, scopes: Scopes) -> str:
    name = scopes.classes.get(path, "").rpartition(".")[2]
    return (".".join(path) or "the model") + (f" ({name})" if name else "")


def _return(b: Builder, forward: Method, outputs: list[Term], names: list[str]) -> None:
    results = [b.owned(term) for term in outputs]
    if len(results) > 1:
        for result, name in zip(results, names, strict=True):
            result.name = result.name or (None if is_made_up(name) else _identifier(name))
        results = b.prim("TupleConstruct", [Type("tuple", tuple(r.type for r in results))], items=tuple(results))
    forward.body.results = results
    forward.result_types = [results[0].type]


def _drop_unread(block: Block) -> None:
    """Drop the ops whose results are unused. The only side effect is a loop's `append` to its list of results."""
    for op in reversed(block.ops):
        appends = op.kind == "aten::append.t" or any(any(inner.walk("aten::append.t")) for inner in op.blocks)
        if not appends and not any(result.users for result in op.results):
            op.erase()
        for inner in op.blocks:
            _drop_unread(inner)


def _complete_paths(block: Block, around: Path, known: dict[Op, Path | None], paths: dict[Op, Path]) -> None:
    """An op without a scope belongs to the module that its neighbours share."""
    ops, following = block.ops, {}
    after = around
    for op in reversed(ops):
        following[op] = after = after if (path := known[op]) is None else path
    before = around
    for op in ops:
        before = paths[op] = common_prefix(before, following[op]) if (path := known[op]) is None else path
        if before[: len(around)] != around:
            paths[op] = around
        for inner in op.blocks:
            _complete_paths(inner, paths[op], known, paths)
