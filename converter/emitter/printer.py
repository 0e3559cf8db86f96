"""The text of `model.py`: imports, definitions and `load`, formatted by ruff."""

from __future__ import annotations

import ast
import subprocess
import textwrap
from collections.abc import Sequence

from ruff import find_ruff_bin  # type: ignore[import-untyped]

from unjit.converter.emitter import syntax
from unjit.converter.emitter.namespace import IMPORTS, Namespace
from unjit.converter.emitter.weights.codec import Weights

_LINE_LENGTH = 120
_STANDARD_LIBRARY = (
    "ctypes", "itertools", "json", "math", "warnings", "OrderedDict", "Enum", "Path", "Any", "NamedTuple",
)  # fmt: skip

_READ_WEIGHTS = '''
def read_weights(path: Path) -> dict[str, Tensor]:
    """Copy each tensor into memory. `load_file` would map the file, so that changing it would corrupt the weights."""
    with safe_open(path, "pt") as index, path.open("rb") as file:
        weights = {name: torch.empty_like(index.get_tensor(name)) for name in index.offset_keys()}
        file.seek(8 + int.from_bytes(file.read(8), "little"))  # past the header
        for tensor in weights.values():
            file.readinto((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return weights
'''
_SKIP_INIT = '''
class SkipInit(torch.overrides.TorchFunctionMode):
    """Leave out the random initialisation. A weight that is not loaded afterwards holds garbage."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return None if func.__name__.endswith(("uniform_", "normal_")) else func(*args, **(kwargs or {}))
'''
_LOAD = '''
def load(device: str | torch.device = "cpu") -> Model:
    """Return the model with its weights, in eval mode."""
'''
_READ = """\
path = Path(__file__).with_name("weights.safetensors")
weights = read_weights(path)
"""
_RESTORE_STRIDES = """\
with safe_open(path, "pt") as file:
    for name, stride in json.loads((file.metadata() or {}).get("strides", "{}")).items():
        weights[name] = weights[name].new_empty_strided(weights[name].shape, stride).copy_(weights[name])
"""
_ASSIGN_EACH = """\
# load_state_dict takes quadratic time in the length of a container.
for name, tensor in model.state_dict(keep_vars=True).items():
    tensor.data = weights[name].expand_as(tensor)
"""
_KEEP_RANGE = """\
for layer in model.modules():
    if isinstance(layer, nnqd.Linear):
        layer.version = 4  # loading from a plain dict selects an older way to quantize the inputs
"""
_SET_APART = """\
others = {name: weights.pop(name) for name in list(weights) if name.startswith(".")}
"""


def print_module(
    title: str, definitions: Sequence[ast.stmt], namespace: Namespace, weights: Weights, libraries: Sequence[str]
) -> str:
    """`libraries` are the lines that make custom ops known."""
    loader = _loader(weights)
    body = "\n\n".join([*namespace.support.values(), *map(ast.unparse, (*namespace.constants, *definitions)), loader])
    used = {name.id for name in syntax.names_in(ast.parse(body))}
    needs_future = any(
        isinstance(node, ast.ClassDef) and not any("nn." in ast.unparse(base) for base in node.bases)
        for node in definitions
    )
    sections = [
        ast.unparse(ast.Module([ast.Expr(ast.Constant(title))], [])),
        "from __future__ import annotations" * needs_future,
        _imports([name for name in _STANDARD_LIBRARY if name in used]),
        _imports([name for name in IMPORTS if name in used and name not in _STANDARD_LIBRARY], libraries),
        "\n".join(line for line in libraries if not line.startswith("import ")),
        body,
    ]
    return _formatted("\n\n".join(filter(None, sections)))


def _imports(names: Sequence[str], libraries: Sequence[str] = ()) -> str:
    lines = [IMPORTS[name] for name in names]
    whole = sorted(line for line in (*lines, *libraries) if line.startswith("import "))
    members: dict[str, list[str]] = {}
    for line in filter(lambda line: line.startswith("from "), lines):
        origin, _, name = line.partition(" import ")
        members.setdefault(origin, []).append(name)
    return "\n".join([*whole, *(f"{origin} import {', '.join(found)}" for origin, found in members.items())])


def _loader(weights: Weights) -> str:
    if not weights.entries:
        steps = "model = Model()\n"
    else:
        steps = "with SkipInit():\n    model = Model()\n" + _READ + _RESTORE_STRIDES * bool(weights.strides)
        steps += "restore_quantized(weights)\n" * weights.has_quantized
        steps += _SET_APART * weights.has_others
        steps += "".join(f"{ast.unparse(statement)}\n" for statement in weights.before)
        steps += _ASSIGN_EACH if weights.is_wide() else "model.load_state_dict(weights, assign=True)\n"
        steps += _KEEP_RANGE * any(
            m.recipe is not None and "dynamic" in m.recipe[0].__module__ for m in weights.root.walk()
        )
    steps += "".join(f"{ast.unparse(statement)}\n" for statement in weights.after)
    return (
        (_READ_WEIGHTS + _SKIP_INIT) * bool(weights.entries)
        + _LOAD
        + textwrap.indent(f"{steps}return model.to(device).eval()\n", "    ", lambda _: True)
    )


def _formatted(code: str) -> str:
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", f"--line-length={_LINE_LENGTH}", "-"]
    done = subprocess.run(command, input=code, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise RuntimeError(f"ruff could not format the generated code: {done.stderr.strip()}")
    return done.stdout
