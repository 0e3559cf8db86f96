"""Turn the passes' own ops into ones that Python can spell."""

from passes.ir import Program


def lower_layouts(program: Program) -> None:
    """No pass makes such ops yet."""
