"""Lets the lowering stop at the output of a chosen module."""

from __future__ import annotations

from unjit.passes.ir import Op, Program

ENDS = "ends_here"  # the argument that marks the op


def mark_end(program: Program, path: str) -> None:
    """Add a marked print of the module's results, which keeps the passes from folding them into later ops."""
    module = next(module for module in program.root.walk() if module.path == path)
    if forward := module.methods.get("forward"):
        forward.body.append(Op("prim::Print", {"items": forward.body.results, ENDS: True}, ()))
        return
    for method in program.methods():
        if own := [op for op in method.walk() if module.contains(op.layer)]:
            Op("prim::Print", {"items": tuple(own[-1].results), ENDS: True}, ()).insert_after(own[-1])


class Ended(Exception):
    def __init__(self, results: list[object]) -> None:
        self.results = results
