"""The commands and their options."""

import atexit
import enum
import gc
import os
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from unjit.converter.cli import summaries
from unjit.converter.cli.pnnx import pnnx
from unjit.converter.cli.terminal import show, show_json, working
from unjit.converter.errors import MismatchError, TargetError
from unjit.converter.limits import without_collector
from unjit.converter.sources.identify import identify
from unjit.converter.targets import TARGETS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 results differ, 2 bad usage or input, 3 unsupported model, 70 a bug in unjit.",
)


class Optimize(enum.StrEnum):
    NONE = "none"
    EXACT = "exact"
    FAST = "fast"


class Precision(enum.StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A TorchScript, .pt2 or ONNX file.", readable=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="SPEC",
        help="One per argument: 1x3x224x224, 512:f32, 1x128:i64:0..30522, a .npy file, or a literal such as 16000.",
    ),
]
Examples = Annotated[
    list[str] | None,
    typer.Option(
        "--example",
        metavar="[METHOD=]FILE",
        help="One whole call: a .pt with the tuple of arguments, a .npz or a .safetensors. Or a folder of such.",
    ),
]
Libraries = Annotated[
    list[str] | None,
    typer.Option("--load", metavar="LIBRARY", help="A Python module or a shared library that defines custom ops."),
]
SecondInputs = Annotated[
    list[str] | None,
    typer.Option("--input2", metavar="SPEC", help="A second size, like --input. The axes that differ stay free."),
]
Targets = Annotated[
    list[str] | None,
    typer.Option(metavar="TARGET", help=f"Write, and verify: {', '.join(TARGETS)}. May be repeated."),
]
Precisions = Annotated[Precision, typer.Option(help="Of a target's weights. int8 is calibrated on the examples.")]
Opset = Annotated[
    int | None, typer.Option(metavar="N", help="Of model.onnx. By default, the lowest that the model needs.")
]
Until = Annotated[str | None, typer.Option(metavar="MODULE", help="The targets end at this module's output.")]
Fix = Annotated[
    list[str] | None,
    typer.Option(metavar="ARGUMENT", help="The targets hold it at the example's value. May be repeated."),
]
Image = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC", help="The targets take HWC bytes, and scale them: imagenet, or MEAN/STD as in 0.5/0.5."
    ),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that convert wrote.", readable=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"unjit {version('unjit')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Turn a model file into readable, verified Python, and into files for a phone."""


@app.command()
def convert(
    model: Model,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="By default named after the model.", readable=False),
    ] = None,
    inputs: Inputs = None,
    inputs2: SecondInputs = None,
    examples: Examples = None,
    optimize: Annotated[
        Optimize, typer.Option(help="exact keeps every output bit; fast also folds weights, within a tolerance.")
    ] = Optimize.EXACT,
    flat: Annotated[bool, typer.Option("--flat", help="Inline all code into one forward.")] = False,
    static: Annotated[
        bool, typer.Option("--static", help="Rely on the example's sizes and dtypes, and reject others.")
    ] = False,
    to: Targets = None,
    precision: Precisions = Precision.FP32,
    opset: Opset = None,
    until: Until = None,
    fix: Fix = None,
    image: Image = None,
    libraries: Libraries = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Do not run the models. Needs no input.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite edited results in DIR. Other files stay.")] = False,
    json: Json = False,
) -> None:
    """Write a model as Python, and verify it."""
    with working(json=json) as progress:
        identify(model)  # a wrong file is refused before the seconds that importing torch takes
        from unjit.converter.api import conversion

        status = 0
        gc.freeze()  # no collection need look at torch's own objects again
        try:
            result = conversion.convert(
                model,
                output,
                inputs=inputs or (),
                inputs2=inputs2 or (),
                examples=examples or (),
                optimize=optimize.value,
                flat=flat,
                static=static,
                to=to or (),
                precision=precision.value,
                opset=opset,
                until=until,
                fix=fix or (),
                image=image,
                libraries=libraries or (),
                verify=not no_verify,
                force=force,
                progress=progress,
            )
        except (MismatchError, TargetError) as error:
            result, status = error.conversion, error.exit_status
    if json:
        show_json(result)
    else:
        show(*summaries.of_conversion(result))
    raise typer.Exit(status)


@app.command()
def export(
    folder: Folder,
    to: Targets = None,
    inputs: Inputs = None,
    inputs2: SecondInputs = None,
    examples: Examples = None,
    static: Annotated[bool, typer.Option("--static", help="Fix all sizes at the first call's.")] = False,
    precision: Precisions = Precision.FP32,
    opset: Opset = None,
    until: Until = None,
    fix: Fix = None,
    image: Image = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Do not run the targets.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite edited files of these targets.")] = False,
    json: Json = False,
) -> None:
    """Write targets from a folder's model.py and weights as they are now, and verify them."""
    with working(json=json) as progress:
        from unjit.converter.api import exporting

        status = 0
        try:
            result = exporting.export(
                folder,
                to=to or (),
                inputs=inputs or (),
                inputs2=inputs2 or (),
                examples=examples or (),
                static=static,
                precision=precision.value,
                opset=opset,
                until=until,
                fix=fix or (),
                image=image,
                verify=not no_verify,
                force=force,
                progress=progress,
            )
        except TargetError as error:
            result, status = error.conversion, error.exit_status
    if json:
        show_json(result)
    else:
        show(*summaries.of_export(result))
    raise typer.Exit(status)


@app.command()
def record(folder: Folder, inputs: Inputs = None, examples: Examples = None, json: Json = False) -> None:
    """After an edit on purpose, record the model's new results for later checks."""
    with working(json=json) as progress:
        from unjit.converter.api import recording

        verdict = recording.record(folder, inputs=inputs or (), examples=examples or (), progress=progress)
    if json:
        show_json(verdict)
    else:
        show(*summaries.of_recording(verdict, folder))
    raise typer.Exit(0 if verdict else MismatchError.exit_status)


@app.command()
def check(
    folder: Folder,
    source: Annotated[
        Path | None, typer.Argument(metavar="[SOURCE]", help="Without it, recorded results are used.", readable=False)
    ] = None,
    inputs: Inputs = None,
    examples: Examples = None,
    rtol: Annotated[float | None, typer.Option(metavar="X", help="Relative tolerance.")] = None,
    atol: Annotated[float | None, typer.Option(metavar="X", help="Absolute tolerance.")] = None,
    libraries: Libraries = None,
    json: Json = False,
) -> None:
    """Check a converted folder again, and find what an edit broke."""
    with working(json=json) as progress:
        from unjit.converter.api import checking

        verdict = checking.check(
            folder,
            source,
            inputs=inputs or (),
            examples=examples or (),
            rtol=rtol,
            atol=atol,
            libraries=libraries or (),
            progress=progress,
        )
    if json:
        show_json(verdict)
    else:
        show(*summaries.of_check(verdict, folder, source))
    raise typer.Exit(0 if verdict else MismatchError.exit_status)


@app.command()
def inspect(
    model: Model,
    inputs: Inputs = None,
    to: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET", help="Also list what would block this target. May be repeated."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as a page for a browser.", readable=False)
    ] = None,
    libraries: Libraries = None,
    json: Json = False,
) -> None:
    """Show what a file holds, and what would block its conversion."""
    with working(json=json) as progress:
        identify(model)
        from unjit.converter.api import inspection

        result = inspection.inspect(
            model, inputs=inputs or (), to=to or (), html=html, libraries=libraries or (), progress=progress
        )
    if json:
        show_json(result)
    else:
        show(*summaries.of_inspection(result))


app.command()(pnnx)


def main() -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # its deprecation notices bypass Python's warnings
    # Collecting cycles among torch's objects, while it is imported and again on exit, would cost most of a second.
    atexit.register(gc.freeze)
    with without_collector():
        app(prog_name="unjit")
