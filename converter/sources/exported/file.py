"""Read the archive of an exported program. Its graph is JSON, and nothing in it is unpickled beyond tensors."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unjit.converter.sources.exported.sizes import TakenSizes, from_sympy
from unjit.converter.sources.exported.trees import Nest

_SCHEMAS = range(5, 9)  # the major versions that torch 2.3 and later write
# The format has numbers of its own for these.
_SERIAL_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64", 9: "complex32",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2",
    31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_SERIAL_ENUMS = {
    "as_scalar_type": _SERIAL_DTYPES,
    "as_layout": {1: "sparse_coo", 2: "sparse_csr", 3: "sparse_csc", 4: "sparse_bsr", 5: "sparse_bsc", 7: "strided"},
    "as_memory_format": {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"},
}
_SERIAL_SCALARS = {"as_int": int, "as_float": float, "as_bool": bool, "as_string": str, "as_none": lambda _: None}
_SERIAL_LISTS = {"as_nested_tensors": "as_tensors", "as_int_lists": "as_ints", "as_float_lists": "as_floats"}


class Named(NamedTuple):
    """A value of the graph."""

    name: str
    kind: str  # "Tensor", "int", "float" or "bool"


class Step(NamedTuple):
    target: str  # `aten::add.Tensor`, `higher_order::cond`, or a function of numbers such as `floordiv`
    args: list[tuple[str, Any]]
    outputs: list[Any]
    stack: str  # of the modules that it was called from


class Flow(NamedTuple):
    """A graph. `values` has each tensor's metadata and each number's formula, as the file has them."""

    inputs: list[Any]
    steps: list[Step]
    outputs: list[Any]
    values: dict[str, Any]

    def every_step(self) -> list[Step]:
        nested = (arg for step in self.steps for _, arg in step.args if isinstance(arg, Flow))
        return [*self.steps, *(step for flow in nested for step in flow.every_step())]


def _decoded(argument: dict[str, Any]) -> Any:
    ((kind, value),) = argument.items()
    if kind in _SERIAL_SCALARS:
        return _SERIAL_SCALARS[kind](value)  # type: ignore[operator]
    if kind in _SERIAL_ENUMS:
        return getattr(torch, _SERIAL_ENUMS[kind][value])
    if kind == "as_tensor":
        return Named(value["name"], "Tensor")
    if kind in ("as_sym_int", "as_sym_float", "as_sym_bool"):
        return Named(value["as_name"], kind.removeprefix("as_sym_")) if "as_name" in value else _decoded(value)
    if kind == "as_optional_tensor":
        return _decoded(value)
    if kind == "as_device":
        return torch.device("cpu")
    if kind == "as_complex":
        return complex(float(value["real"]), float(value["imag"]))
    if kind == "as_graph":
        return _flow(value["graph"])
    if isinstance(value, list):
        return [_decoded({_SERIAL_LISTS.get(kind, kind[:-1]): item}) for item in value]
    raise NotImplementedError(f"an argument that is a {kind.removeprefix('as_').replace('_', ' ')}")


def _flow(graph: dict[str, Any]) -> Flow:
    def target(text: str) -> str:
        op = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+(?:\.\w+)?)", text)
        return f"{op[1]}::{op[2].removesuffix('.default')}" if op else re.sub(r"^(_operator|math|torch)\.", "", text)

    steps = [
        Step(
            target(node["target"]),
            [(each["name"], _decoded(each["arg"])) for each in node["inputs"]],
            list(map(_decoded, node["outputs"])),
            node["metadata"].get("nn_module_stack", ""),
        )
        for node in graph["nodes"]
    ]
    inputs, outputs = (list(map(_decoded, graph[side])) for side in ("inputs", "outputs"))
    return Flow(inputs, steps, outputs, graph["tensor_values"] | graph["sym_int_values"])


def size_in_file(size: dict[str, Any]) -> Any:
    return int(size["as_int"]) if "as_int" in size else size["as_expr"]["expr_str"]


def is_exported_program(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in archive.namelist())


class Stored(NamedTuple):
    path: str  # as `state_dict` would have it
    role: str  # "parameter", "buffer", "unsaved" for any other attribute, or "constant"


class InMemory(NamedTuple):
    """What stands in for the archive's own signature, for a program that was saved only to be read."""

    call: Nest
    result: Nest
    names: list[str]  # of the arguments
    is_own: bool  # unjit exported it, and so torch did not assume that sizes are above 1


class ProgramFile:
    """Raises `NotImplementedError` for what it cannot hold, and other errors if the file is damaged.

    `read` gives a record by its name without the archive's root folder.
    """

    def __init__(self, names: Collection[str], read: Callable[[str], bytes], given: InMemory | None = None) -> None:
        self._names, self._read = names, read
        models = [name for name in names if re.fullmatch(r"models/[^/]*\.json|serialized_exported_program\.json", name)]
        if len(models) != 1:
            raise NotImplementedError(
                "several programs in one archive" if models else "only compiled code, and no graph"
            )
        self._model = Path(models[0]).stem
        program = json.loads(read(models[0]))
        if (version := program["schema_version"]["major"]) not in _SCHEMAS:
            raise NotImplementedError(f"version {version} of the format")
        module = program["graph_module"]
        self.graph = _flow(module["graph"])
        self.modules = [entry["fqn"] for entry in module["module_call_graph"]]
        self.stored: dict[str, Stored] = {}
        self.inputs: list[Any] = []  # those that a caller gives: values of the graph, or constants
        self._read_inputs(module["signature"]["input_specs"])
        self.changes: list[tuple[Any, str]] = []  # each value that is written back, and the input that gets it
        self.results: list[Any] = []
        self._read_outputs(module["signature"]["output_specs"])
        signature, tuples = module["module_call_graph"][0]["signature"], module.get("treespec_namedtuple_fields", {})
        call, result = (Nest.read(json.loads(signature[key])[1], tuples) for key in ("in_spec", "out_spec"))
        self._read_signature(*given[:3] if given else (call, result, signature.get("forward_arg_names") or []))
        self.sizes.add_ranges(program["range_constraints"], is_own=bool(given and given.is_own))
        self.sizes.add_guards(program.get("guards_code") or [])

    @classmethod
    def open(cls, path: Path) -> ProgramFile:
        archive = zipfile.ZipFile(path)
        is_flat = "serialized_exported_program.json" in archive.namelist()
        records = {name if is_flat else name.partition("/")[2]: name for name in archive.namelist()}
        return cls(records, lambda name: archive.read(records[name]))

    def _read_signature(self, call: Nest, result: Nest, names: list[str]) -> None:
        """`call` has the positional arguments, and then the keywords. `arguments` gets both by their names."""
        positional, keywords = call.parts.values()
        own = [names[at] if at < len(names) else f"arg{at}" for at in range(len(positional.parts))]
        self.arguments = Nest("tuple", dict(zip(own, positional.parts.values(), strict=True)) | keywords.parts)
        self.result = result
        if len(self.arguments.paths()) != len(self.inputs) or len(result.paths()) != len(self.results):
            raise ValueError("its signature does not fit its graph")
        metas = [self.graph.values[each.name] if isinstance(each, Named) else None for each in self.inputs]

        def shapes(read: Callable[[Any], Any]) -> list[Any]:
            return [meta and (list(map(read, meta["sizes"])) if "sizes" in meta else read(meta)) for meta in metas]

        def formula(size: dict[str, Any]) -> Any:
            return found if isinstance(found := size_in_file(size), int) else from_sympy(found)

        def hint(size: dict[str, Any]) -> Any:
            return int(size["as_int"] if "as_int" in size else (size["as_expr"].get("hint") or {"as_int": 2})["as_int"])

        self.example_shapes = shapes(hint)
        self.dtypes = [
            _decoded({"as_scalar_type": meta["dtype"]}) if meta and "dtype" in meta else None for meta in metas
        ]
        self.sizes = TakenSizes(shapes(formula), self.example_shapes, self.arguments.paths())

    def _read_inputs(self, specs: list[dict[str, Any]]) -> None:
        for value, ((kind, spec),) in zip(self.graph.inputs, map(dict.items, specs), strict=True):
            if kind in ("user_input", "constant_input"):
                self.inputs.append(value)
            elif kind in ("parameter", "buffer", "tensor_constant"):
                path = spec[f"{kind}_name"]
                role = kind if kind != "tensor_constant" and spec.get("persistent", True) else "unsaved"
                is_literal = kind == "tensor_constant" and re.search(r"lifted_tensor_?\d+$|_tensor_constant\d+$", path)
                self.stored[value.name] = Stored(path, "constant" if is_literal else role)
            else:
                raise NotImplementedError(f"an input that is a {kind.replace('_', ' ')}")

    def _read_outputs(self, specs: list[dict[str, Any]]) -> None:
        inputs = {stored.path: name for name, stored in self.stored.items()}
        for value, ((kind, spec),) in zip(self.graph.outputs, map(dict.items, specs), strict=True):
            if kind in ("user_output", "loss_output"):
                self.results.append(value)
            elif kind.endswith("_mutation"):
                name = spec[kind.replace("mutation", "name")]
                self.changes.append((value, name if kind.startswith("user") else inputs[name]))
            else:
                raise NotImplementedError(f"an output that is a {kind.replace('_', ' ')}")

    def tensors(self, bytes_of: Callable[[str], Tensor] | None = None) -> dict[str, Tensor]:
        """The stored ones, by their names in the graph. Tied ones are one object."""
        found: dict[str, Any] = {}
        for part, early in (("weights", "state_dict"), ("constants", "constants")):
            if (config := f"data/{part}/{self._model}_{part}_config.json") in self._names:
                found |= self._raw(f"data/{part}", json.loads(self._read(config))["config"], bytes_of or self._copied)
            else:
                name = f"serialized_{early}.pt"
                found |= self._unpickled(name if name in self._names else f"data/{part}/{self._model}.pt") or {}
        return {name: found[stored.path] for name, stored in self.stored.items()}

    def _raw(self, folder: str, config: dict[str, Any], bytes_of: Callable[[str], Tensor]) -> dict[str, Tensor]:
        storages: dict[str, Tensor] = {}
        made: dict[Any, Tensor] = {}
        found = {}
        for path, entry in config.items():
            if entry["use_pickle"]:
                raise NotImplementedError(f"{path}, which is a pickled object rather than a plain tensor")
            meta, record = entry["tensor_meta"], f"{folder}/{entry['path_name']}"
            dtype = _decoded({"as_scalar_type": meta["dtype"]})
            sizes, strides = (tuple(map(size_in_file, meta[key])) for key in ("sizes", "strides"))
            if (key := (record, dtype, sizes, strides, offset := size_in_file(meta["storage_offset"]))) not in made:
                if record not in storages:
                    storages[record] = bytes_of(record)
                whole = storages[record].view(dtype) if all(sizes) else torch.empty(0, dtype=dtype)
                made[key] = whole.as_strided(sizes, strides, offset).detach().requires_grad_(meta["requires_grad"])
            found[path] = made[key]
        return found

    def _copied(self, name: str) -> Tensor:
        return torch.frombuffer(bytearray(self._read(name) or b"\0"), dtype=torch.uint8).clone()

    def _unpickled(self, name: str) -> Any:
        data = self._read(name)
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data else None
