"""Names for values that the file does not name."""

from __future__ import annotations

from unjit.converter.emitter import syntax
from unjit.passes.analysis.fingerprint import called_module
from unjit.passes.ir import Op, Value

_TELLING_ARGUMENTS = ("query", "key", "value", "attn_mask", "mask", "weight", "bias", "index", "indices", "grid")
_NOUNS = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not", "isnan"), "mask"),
    **dict.fromkeys(("argmax", "argmin", "argsort", "nonzero"), "indices"),
    **dict.fromkeys(("split", "chunk", "unbind", "split_with_sizes"), "parts"),
    **dict.fromkeys(("slice", "select", "narrow"), "part"),
    **{name: name for name in ("mean", "var", "std", "norm", "zeros", "ones", "device", "dtype")},
    "arange": "positions",
    "pad": "padded",
    "cat": "joined",
    "stack": "stacked",
    "sum": "total",
    "softmax": "weights",
    "sigmoid": "gate",
    "len": "length",
    "size": "shape",
}
_BY_TYPE = {
    "int": "n",
    "float": "number",
    "bool": "flag",
    "str": "text",
    "list": "items",
    "dict": "table",
    "tuple": "result",
}
_RESULTS = {
    "lstm": ("out", "hidden", "cell"),
    "gru": ("out", "hidden"),
    "rnn": ("out", "hidden"),
    "lstmcell": ("hidden", "cell"),
}


def name_by_use(value: Value) -> str | None:
    """From the parameter that the value is passed as."""
    for user in value.users:
        if isinstance(user, Op) and user.kind == "prim::Call" and value.type.name != "Tensor":
            param = (
                user.callee.body.params[list(user.args.values()).index(value)] if value in user.args.values() else value
            )
            return param.name if len(param.name or "") > 2 else None
        if isinstance(user, Op) and not user.blocks and user.kind.startswith("aten::"):
            for name, arg in user.args.items():
                if arg is value and name in _TELLING_ARGUMENTS and (name != "value" or "query" in user.args):
                    return name
    return None


def noun_for(value: Value) -> str | None:
    """From the op that makes the value. None for a tensor that simply carries on from the one before."""
    op = value.op
    if op is None:
        return None
    if op.kind == "aten::size.int" and isinstance(dim := op.args["dim"], int):
        return "batch" if dim == 0 else f"size{dim}" if dim > 0 else "size"
    if op.kind in ("prim::GetAttr", "prim::GetField"):
        return syntax.to_identifier(op.args["name"] if "name" in op.args else op.args["attribute"].name).strip("_")
    if len(op.results) > 1 and (module := called_module(op)):
        names = _RESULTS.get(module.short_class_name.lower(), ())
        return names[op.results.index(value)] if len(names) == len(op.results) else None
    if len(op.results) == 2 and op.kind.startswith("aten::") and op.kind[6:].startswith(("max", "min", "topk", "sort")):
        return ("values", "indices")[op.results.index(value)]
    if op.kind == "prim::ListConstruct" and (item := _appended_name(value)):
        return f"{item}_list" if item.endswith("s") or len(item) < 3 else f"{item}s"
    base = op.kind.partition("::")[2].partition(".")[0]
    if value.type.name == "Tensor" or base in ("len", "size", "device", "dtype") or _NOUNS.get(base) == "parts":
        return _NOUNS.get(base)
    return syntax.snake_case(value.type.definition.name) if value.type.definition else _BY_TYPE.get(value.type.name)


def _appended_name(items: Value) -> str | None:
    appends = (user for user in items.users if isinstance(user, Op) and user.kind == "aten::append.t")
    return next((item.name for op in appends if isinstance(item := op.args["el"], Value) and item.name), None)


def item_name(container: str) -> str:
    """`block` for `blocks`."""
    name = syntax.to_identifier(container)
    if name.endswith(("ches", "shes", "sses")):
        return name[:-2]
    return name[:-1] if name.endswith("s") and len(name) > 3 else "layer"
