"""Clear away what would only clutter the output, at every level of optimisation."""

from __future__ import annotations

from unjit.passes.analysis.fingerprint import fingerprint_of
from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Attribute, Block, Method, Op


def drop_unused_ops(method: Method, context: Context) -> int:
    return drop_unused(method.body, context.effectful)


def drop_unused(block: Block, effectful: set[Op]) -> int:
    """Drop the ops that do nothing, and the results of branches that nothing reads."""
    count = 0
    for op in reversed(block.ops):
        if op.kind in ("prim::If", "prim::With"):
            keep_results(op, [bool(result.users) for result in op.results])
        for inner in op.blocks:
            count += drop_unused(inner, effectful)
        is_needed = any(inner.first for inner in op.blocks) if op.kind == "prim::If" else op in effectful
        if not is_needed and not any(result.users for result in op.results):
            op.erase()
            count += 1
    return count


def keep_results(op: Op, wanted: list[bool]) -> None:
    op.results = [result for result, keep in zip(op.results, wanted, strict=True) if keep]
    for block in op.blocks:
        if block.results:
            block.results = [result for result, keep in zip(block.results, wanted, strict=True) if keep]


@whole_program
def tidy_constants(context: Context) -> int:
    """Drop the constants that nothing reads, and name the others after the argument that they are used as."""
    program = context.program
    first_readers: dict[Attribute, Op | None] = {}
    for method in program.methods():
        for op in method.walk():
            for operand in (*op.operands, *(result for block in op.blocks for result in block.results)):
                if isinstance(operand, Attribute):
                    first_readers.setdefault(operand, op)
        for result in method.body.results:
            if isinstance(result, Attribute):
                first_readers.setdefault(result, None)
    for module in program.root.walk():
        for attribute in [a for a in module.attributes.values() if a.role == "constant"]:
            del module.attributes[attribute.name]
    for attribute, reader in first_readers.items():
        if attribute.role == "constant":
            attribute.name = attribute.owner.free_name(_name_for(attribute, reader))
            attribute.owner.attributes[attribute.name] = attribute
    return sum(attribute.role == "constant" for attribute in first_readers)


def _name_for(constant: Attribute, reader: Op | None) -> str:
    if not constant.name.startswith("constant") or reader is None:
        return constant.name
    role = next((name for name, arg in reader.args.items() if arg is constant), "")
    return role if role in ("weight", "bias", "mask", "attn_mask", "index", "window", "grid") else "constant"


@whole_program
def merge_equal_methods(context: Context) -> int:
    """Merge the identical methods of a module. A trace has a separate method for each call of the module."""
    same: dict[Method, Method] = {}
    for module in reversed(list(context.program.root.walk())):
        for op in (op for method in module.methods.values() for op in method.walk("prim::Call")):
            if twin := same.get(op.callee):
                op.become(op.kind, dict(zip(twin.keywords, op.args.values(), strict=True)))
                op.callee = twin
        calls = [method for method in module.methods.values() if method.is_traced_call]
        if len(calls) > 1:
            seen: dict[object, Method] = {}
            for method in calls:
                if (first := seen.setdefault(fingerprint_of(method), method)) is not method:
                    same[module.methods.pop(method.name)] = first
    return len(same)
