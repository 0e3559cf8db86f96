"""Tidy the signatures that tracing made up for submodules. Each such method has exactly one call."""

from __future__ import annotations

from collections import Counter, defaultdict

from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Method, Op, Value
from unjit.passes.ir.types import TENSOR, list_of
from unjit.passes.pythonic.control import RETURN


@whole_program
def tidy_signatures(context: Context) -> int:
    calls = [op for method in context.program.methods() for op in method.walk("prim::Call")]
    counts = Counter(call.callee for call in calls)
    calls = [
        call
        for call in calls
        if counts[call.callee] == 1 and call.callee.is_traced_call and not call.callee.owner.recipe
    ]
    for call in reversed(calls):  # innermost first
        _drop_returned_arguments(call)
    for call in calls:
        for param, arg in zip(call.callee.body.params, call.args.values(), strict=True):
            if param.name is None and isinstance(arg, Value):
                param.name = arg.name
    _gather_lists(calls)
    return len(calls)


def _drop_returned_arguments(call: Op) -> None:
    """Drop results that are just arguments. A trace returns those when a cast such as `x.float()` did nothing."""
    method: Method = call.callee
    arguments = dict(zip(method.body.params, call.args.values(), strict=True))
    end = method.body.last
    if end is None or end.kind != RETURN:
        return
    pairs = list(zip(call.results, end.args["values"], strict=True))
    kept = [(result, given) for result, given in pairs if given not in arguments] or pairs
    for result, given in pairs:
        if (result, given) not in kept:
            result.replace_with(arguments[given])
        elif result.name is None and len(kept) > 1 and isinstance(given, Value):
            result.name = given.name
    call.results = [result for result, _ in kept]
    end.set("values", tuple(given for _, given in kept))
    method.result_types = [result.type for result in call.results]


def _gather_lists(calls: list[Op]) -> None:
    """Pass a list as one argument. A trace passes its items, which would give one class for each list length."""
    kin: defaultdict[str, list[tuple[Op, Op]]] = defaultdict(list)
    for call in calls:
        params = call.callee.body.params
        reader = params[0].only_user if params else None
        if reader and reader.args.get("tensors") == tuple(params) and all(param.only_user for param in params):
            kin[call.callee.owner.class_name].append((call, reader))
    for found in kin.values():
        if len({len(call.args) for call, _ in found}) > 1:
            for call, reader in found:
                method: Method = call.callee
                method.keywords, method.body.params = [], []
                reader.set("tensors", method.add_param(list_of(TENSOR), "tensors"))
                call.become(call.kind, {"tensors": tuple(call.args.values())})
