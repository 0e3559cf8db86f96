"""Drop layers that do nothing after the other passes have run.

    before:  nn.Sequential(nn.Conv2d(3, 8, 3), nn.Identity(), nn.ReLU())
    after:   nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())

In a numbered container the later layers are renumbered, so an idle layer stays if that would rename a weight.
"""

from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Module


@whole_program
def drop_idle_layers(context: Context) -> int:
    busy = {op.layer for each in context.program.methods() for op in each.walk()}
    dropped = 0
    for module in context.program.root.walk():
        is_numbered = list(module.children) == [str(number) for number in range(len(module.children))]
        for child in reversed(list(module.children.values())):
            if _is_idle(child, busy) and len(module.children) > is_numbered:
                del module.children[child.name]
                dropped += 1
            elif is_numbered and any(below.attributes for below in child.walk()):
                break
        if is_numbered:
            for number, child in enumerate(module.children.values()):
                child.name = str(number)
            module.children = {child.name: child for child in module.children.values()}
    return dropped


def _is_idle(layer: Module, busy: set[Module | None]) -> bool:
    return layer not in busy and not (layer.attributes or layer.methods or layer.children)
