"""Who may import what. docs/architecture.md gives the reasons."""

import ast
import functools
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path for name in ("converter", "passes") for path in ROOT.glob(f"{name}/**/*.py")
}


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports_of(path):
    nodes = nodes_of(path)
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
    assert not importers(r"(unjit\.(?!passes)|(pathlib|os|io|shutil|subprocess|tempfile|zipfile)\b)", "passes/")


def test_the_packages_are_known_only_under_unjit():
    assert not importers(r"(converter|passes)\b")


def test_only_the_command_line_knows_typer_and_rich():
    assert importers(r"(typer|rich)\b")
    assert not outside(importers(r"(typer|rich)\b"), "converter/cli/")
    assert not outside(importers(r"unjit\.converter\.cli\b"), "converter/cli/")


@pytest.mark.parametrize(
    ("part", "later"),
    [
        ("passes/ir", "small|analysis|ops|exact|fast|layout|pythonic|lower|fitting|context|pipeline"),
        ("passes/small", "analysis|ops|exact|fast|layout|pythonic|lower|fitting|context|pipeline"),
        ("passes/(ops|analysis)", "exact|fast|pythonic|lower|fitting|pipeline"),
        ("passes/(exact|fast|layout|pythonic)", "lower|fitting|pipeline"),
        ("passes/lower", "exact|fast|pythonic|fitting|pipeline"),
        ("passes/fitting", "analysis|ops|exact|fast|layout|pythonic|lower|pipeline"),
        ("converter/sources", "emitter|verify|output|targets|pnnx|api"),
        ("converter/inputs", "emitter|verify|output|targets|pnnx|api"),
        ("converter/emitter", "sources|inputs|verify|output|targets|pnnx|api"),
        ("converter/verify", "targets|pnnx|api"),
        ("converter/targets", "emitter|pnnx|api"),
        ("converter/api", "pnnx"),
    ],
)
def test_no_part_imports_a_later_one(part, later):
    assert not importers(rf"unjit\.{part.partition('/')[0]}\.({later})\b", f"{part}/")


def users_of(pattern):
    """The files whose code has a dotted name that matches."""

    def names(path):
        nodes = nodes_of(path)
        return [*imports_of(path), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]

    return {name for name, path in SOURCES.items() if any(re.search(pattern, found) for found in names(path))}


def test_only_its_own_source_touches_torchscript():
    assert users_of(r"^torch\.jit\b")
    assert not outside(users_of(r"^torch\.jit\b"), "converter/sources/torchscript/running/")
    # The table of overloads is also that of `torch.ops`.
    assert outside(users_of(r"^torch\._C\._jit_"), "converter/sources/torchscript/running/") == {"passes/ir/schemas.py"}


def test_what_runs_a_torchscript_file_shares_no_code_with_what_reads_it():
    readers = r"unjit\.(passes|converter\.(emitter|runtime|sources\.torchscript\.(?!running)))"
    assert not importers(readers, "converter/sources/torchscript/running/")


def test_nothing_patches_code_or_looks_into_frames():
    assert not users_of(r"^unittest|\.(_getframe|currentframe|walk_stack|tb_frame|f_locals|f_back|settrace)$")
    # These read the lines of an error that has been raised, to say where it was.
    assert users_of(r"^(traceback\.extract_|inspect\.stack)") == {
        "converter/errors.py",
        "converter/verify/locate.py",
        "converter/sources/exported/following.py",
    }


def test_the_helpers_of_model_py_stand_alone():
    helpers = [path for name, path in SOURCES.items() if re.match(r"converter/runtime/(?!__init__)", name)]
    packages = {
        found.partition(".")[0]
        for path in helpers
        for found in imports_of(path)
        if not found.startswith("unjit.converter.runtime.")
    }
    assert packages - sys.stdlib_module_names == {"torch"}


def test_the_writers_read_the_lowering_and_export_nothing_through_torch():
    assert not users_of(r"^(torch\.onnx|onnxscript|onnx_ir|sympy)\b")
    exporters = "converter/targets/exported/", "converter/sources/exported/", "converter/api/opening.py"
    assert not outside(users_of(r"^torch\.(export|fx)\b"), *exporters)
    assert not importers(r"unjit\.passes\.(ops|analysis|lower)\b", "converter/targets/(onnx|ncnn|mnn|litert|paddle)")
