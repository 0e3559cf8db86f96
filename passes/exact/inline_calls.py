"""Put the code of every submodule and function into the method that calls it.

    before:  def forward(self, x): return self.block(x) + 1
    after:   def forward(self, x): return self.block.conv(x).relu() + 1

Attributes and layers stay where they are. The methods of a TorchScript class, and what they call, remain.
"""

from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Arg, Method, Module, Op, Program, Value, rename
from unjit.passes.ir.types import Class


@whole_program
def inline_calls(context: Context) -> int:
    program = context.program
    inlined = 0
    for public in program.root.methods.values():
        waiting = list(public.walk("prim::Call"))
        while waiting:
            call = waiting.pop()
            if not isinstance(call.callee.owner, Class) and call.callee.owner is not program.root:
                waiting += _inline(call)
                inlined += 1
    _drop_uncalled(program)
    return inlined


def _inline(call: Op) -> list[Op]:
    """Replace the call by a copy of its callee, and return the calls in that copy."""
    callee: Method = call.callee
    given = {**callee.defaults, **call.args}
    renamed: dict[Value, Arg] = {p: given[name] for name, p in zip(callee.keywords, callee.body.params, strict=True)}
    copies = [op.copy(renamed).insert_before(call) for op in callee.body.ops]
    call.replace_with(*rename(callee.body.results, renamed))
    nested = (inner for op in copies for block in op.blocks for inner in block.walk())
    return [op for op in (*copies, *nested) if op.kind == "prim::Call"]


def _drop_uncalled(program: Program) -> None:
    kept = [*program.root.methods.values(), *(method for cls in program.classes for method in cls.methods.values())]
    called = set(kept)
    for method in kept:
        callees = {op.callee for op in method.walk("prim::Call")} - called
        called |= callees
        kept += callees
    for method in program.methods():
        if method not in called and isinstance(method.owner, Module):
            del method.owner.methods[method.name]
    program.functions = [function for function in program.functions if function in called]
