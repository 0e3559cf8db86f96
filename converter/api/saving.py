"""`save_weights`: put a fine-tuned model's weights where its model.py loads them."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from unjit.converter.emitter.weights.safetensors_file import DTYPES, write_safetensors
from unjit.converter.errors import InputError
from unjit.converter.output.folder import scratch_in
from unjit.converter.values import is_ordinary, plain
from unjit.converter.verify.comparison import identical
from unjit.converter.verify.judging import load_model
from unjit.converter.wording import listed

_NAME = "weights.safetensors"


def save_weights(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Replace the folder's weights.safetensors, in one step, with the model's parameters and buffers.

    That file also holds tensors that are not in the `state_dict`, which saving with safetensors itself would lose.
    Raises `InputError`, and replaces nothing, if the folder's `load()` would not give these weights back.
    """
    path, model = Path(folder, _NAME), _unwrapped(model)
    try:
        with safe_open(path, "pt") as file:
            old = {name: file.get_tensor(name) for name in file.offset_keys()}
            strides = json.loads((file.metadata() or {}).get("strides", "{}"))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}", "Give the folder that the model was loaded from.") from error
    tensors, keys = _entries(model, old), {name for name in old if not name.startswith(".")}
    strides = {name: own for name, own in strides.items() if name in tensors and tensors[name].shape == old[name].shape}
    with scratch_in(path.parent) as staged:
        write_safetensors(staged / _NAME, tensors, {"strides": json.dumps(strides)} if strides else {})
        kept = len(keys & tensors.keys())
        del old, tensors  # which point into the file that is to be replaced
        if (loaded := _loaded_with(staged, path.parent)) is not None:
            _require_equal(loaded, model)
        elif 2 * kept < len(keys):
            raise InputError(
                f"this {type(model).__name__} is not the model in {folder}: it has {kept} of its {len(keys)} weights",
                "Nothing was replaced. If that is on purpose, change model.py first.",
            )
        (staged / _NAME).replace(path)


def _unwrapped(model: Any) -> nn.Module:
    """Without the wrappers of `torch.compile` and of parallel training, which change every key."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def _entries(model: nn.Module, old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A quantized layer keeps its old entries, since `load` builds it from a form of its own."""
    packed = [name[1:].rsplit(".", 2)[0] + "." for name in old if name[0] == "." and name.endswith(".weight.scales")]
    tensors = {name: x for name, x in old.items() if name.startswith((".", *packed))}
    state = model.state_dict(keep_vars=True)
    unsaved = {f".{name}": x for name, x in model.named_buffers() if name not in state and f".{name}" in old}
    taken = {id(state[name]) for name in old if name in state}  # the file has a tied tensor under one of its names
    for name, value in sorted((state | unsaved).items()):
        is_plain = isinstance(value, Tensor) and is_ordinary(value) and value.dtype in DTYPES
        is_encoded = name not in old and any(other.startswith(f".{name}.") for other in old)
        if is_plain and (name in old or id(value) not in taken) and not (is_encoded or name.startswith(tuple(packed))):
            tensors[name] = value.detach().cpu()
            taken.add(id(value))
    return tensors


def _loaded_with(staged: Path, folder: Path) -> nn.Module | None:
    """The folder's model with the staged weights. None if it does not load, as before model.py gets a new layer."""
    for name in [path.relative_to(folder) for path in folder.rglob("*.py")]:
        if not any(part.startswith(".") for part in name.parts):  # a scratch folder, or a virtual environment
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, staged / name)
    try:
        return load_model(staged)
    except Exception:  # it is its owner's to edit
        return None


def _require_equal(loaded: nn.Module, model: nn.Module) -> None:
    def tensors(module: nn.Module) -> dict[str, Any]:
        found = module.state_dict() | dict(module.named_buffers(remove_duplicate=False))
        return {name: x.detach().cpu() if isinstance(x, Tensor) else plain(x) for name, x in found.items()}

    theirs = tensors(loaded)
    if lost := [name for name, x in tensors(model).items() if name not in theirs or not identical(x, theirs[name])]:
        raise InputError(
            f"model.py would not load the new values of {listed(lost)}",
            "Nothing was replaced. model.py shares these weights, has them as constants, or lacks them. Edit it first.",
        )
