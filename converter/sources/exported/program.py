"""An exported program in the IR: translate it flat, and then cut it into its modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from unjit.converter.errors import UnsupportedError
from unjit.converter.sources.exported.builder import Builder, Calls, type_of
from unjit.converter.sources.exported.file import Named, ProgramFile
from unjit.converter.sources.exported.graphs import Translator
from unjit.converter.sources.exported.modules import Tree
from unjit.converter.sources.exported.signature import Checks, Nesting, add_checks, add_parameters
from unjit.converter.sources.flat.classes import name_classes
from unjit.converter.sources.flat.outline import Outliner
from unjit.converter.sources.flat.paths import module_at
from unjit.passes.ir import Block, Method, Program


def read_program(
    file: ProgramFile, tensors: Mapping[str, Tensor], conditions: Sequence[str], *, checks: Checks
) -> Program:
    """Raises `UnsupportedError` with every obstacle."""
    tree, nesting = Tree(file, tensors), Nesting()
    root = tree.root
    forward = root.methods["forward"] = Method("forward", root)
    b = Builder(forward.body)
    given = add_parameters(b, forward, file, nesting)
    functions = add_checks(b, file, given, conditions, checks=checks)
    values = {x.name: value for x, value in zip(file.inputs, given, strict=True) if isinstance(x, Named)}
    inputs = tree.attributes | values
    translator = Translator(b, tree.calls_of)
    wanted = file.graph._replace(outputs=[file.results, [value for value, _ in file.changes]])
    results, changed = translator.flow(wanted, *(inputs[x.name] if isinstance(x, Named) else x for x in wanted.inputs))
    if translator.obstacles:
        raise UnsupportedError.listing([(construct, _where(calls, tree)) for construct, calls in translator.obstacles])
    for value, (_, name) in zip(changed, file.changes, strict=True):
        b.op("aten::copy_", inputs[name], value)
    forward.body.results = [nesting.packed(b, file.result, iter(results))]
    forward.result_types = [type_of(forward.body.results[0])]
    _drop_unread_numbers(forward.body)
    is_straight = not any(op.kind == "prim::Loop" or (op.blocks and op.results) for op in forward.walk())

    tree.inline_layers(b.origins)
    reads = tree.bring_attributes_near(forward.body, b.origins)
    paths = {op: max(calls, key=len, default=()) for op, calls in b.origins.items()}
    Outliner(paths, (), translator.shapes, translator.symbols, b.origins).outline(forward.body, root, ())
    for read in reads:
        read.replace_with(read.args["attribute"])
    tree.sort_children()
    name_classes(root, {(): tree.class_name})
    classes = list(nesting.classes.values())
    return Program(
        root,
        functions,
        classes,
        "an exported program",
        traced=is_straight,
        hides_numbers=False,
        checks_inputs=checks != "sizes",
    )


def _drop_unread_numbers(block: Block) -> None:
    """Those that only an omitted check read, and the transposes that are now part of a linear layer."""
    for op in reversed(list(block.walk())):
        is_number = len(op.results) == 1 and op.result.type.name in ("int", "bool", "float") and not op.blocks
        if (is_number or op.kind == "aten::permute") and not op.result.users:
            op.erase()


def _where(calls: Calls, tree: Tree) -> str:
    module = module_at(tree.root, max(calls, key=len, default=()))
    return f"{module.path or 'the model'} ({module.short_class_name or tree.class_name.rpartition('.')[2]})"
