"""`model_pnnx.py`: a converted model.py whose `Model` loads its own weights, with pnnx's functions."""

from __future__ import annotations

import ast
import runpy
import subprocess
import textwrap
from pathlib import Path
from typing import Any

import torch
from ruff import find_ruff_bin  # type: ignore[import-untyped]

from converter.emitter.syntax import names_in, unused_name
from converter.inputs.specs import TensorSpec
from converter.pnnx.inputs import arranged_in_python, drawing_lines, flattened
from converter.verify.standalone import Subject

_FUNCTIONS = '''
def {example_inputs}() -> tuple:
{drawing}
    return {arguments}


@torch.no_grad()
def test_inference():
    model = Model()
    return model(*{example_inputs}())


def export_torchscript() -> None:
    """Trace the model into this file's name plus `.pt`."""
    torch.jit.trace(Model(), {example_inputs}(), strict=False).save(f"{{__file__}}.pt")


def export_onnx() -> None:
    """Export the model into this file's name plus `.onnx`."""
    torch.onnx.export(
        Model(),
        {example_inputs}(),
        f"{{__file__}}.onnx",
        input_names=[f"in{{index}}" for index in range({inputs})],
        output_names=[f"out{{index}}" for index in range({outputs})],
        dynamo=False,
    )


if __name__ == "__main__":
    print(test_inference())
'''
_FLAT_CALL = '''
    def __call__(self, *args, **kwargs):
        """Take the tensors one by one, as well as in the containers that `forward` names."""
        if len(args) == {count} and all(isinstance(arg, torch.Tensor) for arg in args):
            args = {arguments}
        return super().__call__(*args, **kwargs)
'''
_RUFF = ("--isolated", "--no-cache", "--line-length=120", "--quiet", "-")


def adapted(code: str, weights_name: str, specs: tuple[Any, ...], outputs: int) -> str:
    """The text is edited line by line, so that its comments stay."""
    tree, lines = ast.parse(code), [f"{line}\n" for line in code.split("\n")]
    taken = {name.id for name in names_in(tree)}
    defined = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}

    def replace(node: ast.stmt, text: str) -> None:
        assert node.end_lineno
        lines[node.lineno - 1 : node.end_lineno] = [text, *[""] * (node.end_lineno - node.lineno)]

    def append(node: ast.stmt, text: str) -> None:
        assert node.end_lineno
        lines[node.end_lineno - 1] += text

    load, model = defined["load"], defined["Model"]
    _docstring, building, *steps, ending = load.body
    loading = "".join(lines[building.end_lineno : ending.lineno - 1]).replace(
        '"weights.safetensors"', repr(weights_name)
    )
    loader = unused_name("load_weights", taken)
    replace(load, f"def {loader}(model: Model) -> None:\n{loading}" if steps else "")
    if "SkipInit" in defined:
        replace(defined["SkipInit"], "")

    finish = f"        {loader}(self)\n" * bool(steps) + "        self.eval()\n"
    methods = {node.name: node for node in model.body if isinstance(node, ast.FunctionDef)}
    if "__init__" in methods:
        append(methods["__init__"], finish)
    else:
        lines[model.lineno - 1] += f"    def __init__(self) -> None:\n        super().__init__()\n{finish}\n"
    tensors = flattened(specs)
    if not all(isinstance(spec, TensorSpec) for spec in specs):
        append(model, _FLAT_CALL.format(count=len(tensors), arguments=arranged_in_python(specs, "args[{}]")))

    functions = _FUNCTIONS.format(
        example_inputs=unused_name("example_inputs", taken),
        drawing=textwrap.indent("\n".join(drawing_lines(tensors)), "    "),
        arguments=arranged_in_python(specs, "in{}"),
        inputs=len(tensors),
        outputs=outputs,
    )
    return formatted("".join(lines) + functions)


def formatted(code: str) -> str:
    """Also drops the imports that only the replaced code needed."""
    for command in (("check", "--select=F401", "--fix-only"), ("format",)):
        code = subprocess.run(
            [find_ruff_bin(), *command, *_RUFF], input=code, capture_output=True, encoding="utf-8", check=True
        ).stdout
    return code


def subject_of(path: Path) -> Subject:
    with torch.random.fork_rng(devices=[]):
        return Subject(runpy.run_path(str(path))["Model"]())
