"""Who may import what. docs/architecture.md gives the reasons."""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path for name in ("converter", "passes") for path in ROOT.glob(f"{name}/**/*.py")
}


def imports_of(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    }


def importers(imported, among="."):
    """The files, of those that match `among`, that import something that matches `imported`."""
    chosen = {name: path for name, path in SOURCES.items() if re.match(among, name)}
    assert chosen
    return {name for name, path in chosen.items() if any(re.match(imported, found) for found in imports_of(path))}


def outside(names, *places):
    return {name for name in names if not name.startswith(places)}


def test_passes_know_neither_the_converter_nor_files():
    assert not importers(r"(converter|unjit|pathlib|os|io|shutil|subprocess|tempfile|zipfile)\b", "passes/")


def test_only_the_command_line_knows_typer_and_rich():
    assert importers(r"(typer|rich)\b")
    assert not outside(importers(r"(typer|rich)\b"), "converter/cli/")
    assert not outside(importers(r"converter\.cli\b"), "converter/cli/")


@pytest.mark.parametrize(
    ("stage", "later"),
    [
        ("tracer", r"converter\.(emitter\.(?!support)|targets|pnnx|conversion)"),
        ("emitter", r"converter\.(tracer|verify|targets|pnnx|conversion)"),
        ("verify", r"converter\.(targets|pnnx|conversion)"),
        ("targets", r"converter\.(pnnx|conversion)"),
    ],
)
def test_no_stage_imports_a_later_one(stage, later):
    assert not importers(later, f"converter/{stage}/")


def test_only_the_tracer_and_the_verifier_touch_torchscript():
    def touches(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return any(isinstance(node, ast.Attribute) and ast.unparse(node) == "torch.jit" for node in nodes)

    users = {name for name, path in SOURCES.items() if touches(path)}
    assert users
    assert not outside(users, "converter/tracer/", "converter/verify/")


@pytest.mark.parametrize("copied", ["converter/verify/standalone.py", "converter/emitter/support/"])
def test_what_is_copied_into_an_output_folder_stands_alone(copied):
    packages = {
        found.partition(".")[0]
        for name, path in SOURCES.items()
        if name.startswith(copied)
        for found in imports_of(path)
    }
    assert "torch" in packages
    assert packages - sys.stdlib_module_names <= {"torch", "onnx", "onnxruntime"}  # these two for an ONNX source


def test_the_public_module_only_gathers_names():
    kinds = {type(node) for node in ast.parse((ROOT / "unjit.py").read_text()).body}
    assert kinds == {ast.Expr, ast.ImportFrom, ast.Assign}
