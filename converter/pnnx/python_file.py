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

from unjit.converter.emitter.syntax import names_in, unused_name
from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.pnnx.inputs import arranged_in_python, drawing_lines, flattened
from unjit.converter.sources.loaded import Loaded
from unjit.converter.verify.observing import Subject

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
    """`Model` and `load` are rebuilt. The other statements keep their text, and with it their comments."""
    tree = ast.parse(code)
    taken = {name.id for name in names_in(tree)}
    load, model = (next(node for node in tree.body if _title(node) == title) for title in ("load", "Model"))
    assert isinstance(load, ast.FunctionDef) and isinstance(model, ast.ClassDef)
    loader = _loader(load, unused_name("load_weights", taken), weights_name)
    _constructor(model).body += ast.parse(f"{loader.name}(self)\n" * bool(loader.body) + "self.eval()").body
    tensors = flattened(specs)
    if not all(isinstance(spec, TensorSpec) for spec in specs):
        model.body += ast.parse(
            _FLAT_CALL.format(count=len(tensors), arguments=arranged_in_python(specs, "args[{}]"))
        ).body

    def text(node: ast.stmt) -> str:
        if _title(node) == "SkipInit" or (node is load and not loader.body):
            return ""
        if node is load or node is model or getattr(node, "decorator_list", None):
            return ast.unparse(loader if node is load else node)
        is_for_its_ops = isinstance(node, ast.Import) and not node.names[0].asname and node.names[0].name not in taken
        return f"{ast.get_source_segment(code, node)}{'  # noqa: F401' * is_for_its_ops}"

    functions = _FUNCTIONS.format(
        example_inputs=unused_name("example_inputs", taken),
        drawing=textwrap.indent("\n".join(drawing_lines(tensors)), "    "),
        arguments=arranged_in_python(specs, "in{}"),
        inputs=len(tensors),
        outputs=outputs,
    )
    return formatted("\n".join([*map(text, tree.body), functions]))


def _title(node: ast.stmt) -> str | None:
    return getattr(node, "name", None)


def _loader(load: ast.FunctionDef, name: str, weights_name: str) -> ast.FunctionDef:
    """A function with the steps that `load` takes between building the model and returning it."""
    (loader,) = ast.parse(f"def {name}(model: Model) -> None: ...").body
    assert isinstance(loader, ast.FunctionDef)
    _docstring, _building, *loader.body, _ending = load.body
    for node in ast.walk(loader):
        if isinstance(node, ast.Constant) and node.value == "weights.safetensors":
            node.value = weights_name
    return loader


def _constructor(model: ast.ClassDef) -> ast.FunctionDef:
    if "__init__" not in map(_title, model.body):
        model.body[:0] = ast.parse("def __init__(self) -> None: super().__init__()").body
    return next(node for node in model.body if isinstance(node, ast.FunctionDef) and node.name == "__init__")


def formatted(code: str) -> str:
    """Also drops the imports that only the replaced code needed."""
    for command in (("check", "--select=F401", "--fix-only"), ("format",)):
        code = subprocess.run(
            [find_ruff_bin(), *command, *_RUFF], input=code, capture_output=True, encoding="utf-8", check=True
        ).stdout
    return code


def subject_of(path: Path) -> Subject:
    with torch.random.fork_rng(devices=[]):
        return Subject(Loaded(runpy.run_path(str(path))["Model"]()))
