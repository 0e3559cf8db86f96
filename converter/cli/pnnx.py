"""The command that takes pnnx's arguments."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from unjit.converter.cli import summaries
from unjit.converter.cli.terminal import show, working
from unjit.converter.pnnx.request import parse
from unjit.converter.sources.identify import identify

if TYPE_CHECKING:
    from unjit.converter.pnnx.command import Outcome


def pnnx(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The TorchScript or ONNX file.", readable=False)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As for pnnx.")] = None,
) -> None:
    """Take pnnx's arguments and write its files, verified.

    \b
    inputshape=[1,3,224,224],[1,16]i64   one shape per tensor; by default those that the file records
    input=x.npy,ids.npy                  or real values
    inputshape2=, input2=                a second size, which leaves the axes that differ open
    optlevel=0|1|2                       2 also folds weights in model_pnnx.py, which is otherwise exact
    fp16=1|0                             float16 weights for ncnn
    device=cpu|gpu                       accepted; all runs on the CPU
    customop=ops.so,...                  libraries with custom ops
    moduleop=package.Class,...           modules that stay one node of the pnnx graph
    pnnxparam=, pnnxbin=, pnnxpy=, pnnxonnx=, ncnnparam=, ncnnbin=, ncnnpy=
                                         where each file goes; empty for none
    """
    with working(json=False) as progress:
        request = parse(model, arguments or ())
        identify(model)
        from unjit.converter.pnnx import command

        gc.freeze()
        outcome = command.run(request, progress)
    show(*_summary(outcome))
    show(*(Text.assemble(("warning: ", "bold yellow"), warning) for warning in outcome.warnings), stderr=True)
    raise typer.Exit(outcome.exit_status)


def _summary(outcome: "Outcome") -> Iterator[Text]:
    source, verdict = outcome.conversion.source, outcome.conversion.verdict
    assert verdict is not None
    lacking = " without ncnn" if outcome.exit_status else ""
    title = f"Converted {source}{lacking} in {outcome.seconds:.1f} s: " if verdict else f"Could not convert {source}: "
    yield Text.assemble(title, summaries.outcome(verdict))
    yield from summaries.evidence(verdict)
    for target in filter(None, outcome.targets):
        error = f"error {summaries.closeness(target.error, target.tolerance)}" if target.error else "no error"
        yield summaries.row(target.name, f"verified, {error}" if target.status == "verified" else target.status)
        yield from summaries.duties(target)
    if verdict:
        yield summaries.row("wrote", ", ".join(map(str, outcome.files)) or "nothing")
    else:
        yield Text("No file was written. To study the result, run unjit convert.")
