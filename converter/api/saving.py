"""`save_weights`: put a fine-tuned model's weights where its model.py loads them."""

from __future__ import annotations

import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from unjit.converter.emitter.weights.safetensors_file import DTYPES, write_safetensors
from unjit.converter.errors import InputError
from unjit.converter.output.folder import scratch_in
from unjit.converter.values import is_ordinary


def save_weights(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Replace the folder's weights.safetensors, in one step, with the model's `state_dict`.

    Beside a `state_dict`, that file holds the model's other tensors, under names that start with a dot. Saving with
    safetensors itself would lose them. Here they stay as they are, as do quantized and sparse weights.
    """
    path = Path(folder, "weights.safetensors")
    try:
        with safe_open(path, "pt") as file:
            old = {name: file.get_tensor(name) for name in file.offset_keys()}
            strides = json.loads((file.metadata() or {}).get("strides", "{}"))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}", "Give the folder that the model was loaded from.") from error
    if shared := [name for name, _ in model.named_parameters() if f".{name}.memory" in old]:
        raise InputError(f"{shared[0]} shares its memory with another tensor, so it cannot be saved on its own")
    state = model.state_dict(keep_vars=True)
    packed = {name[1:].removesuffix(".scales") for name in old if name[0] == "." and name.endswith(".scales")}
    layers = {name.rpartition(".")[0] for name in packed}  # which `load` builds from its own form of their state
    tensors = {name: x for name, x in old.items() if name[0] == "." or name.rpartition(".")[0] in layers}
    # Of the names of a tied tensor, the file has one.
    taken = {id(state[name]) for name in old if name in state}
    for name, value in sorted(state.items()):
        is_own = name in old or id(value) not in taken
        if is_own and _is_plain(value) and not any(name.startswith(f"{layer}.") for layer in layers):
            tensors[name] = value.detach().cpu()
            taken.add(id(value))
    strides = {
        name: each for name, each in strides.items() if name in tensors and tensors[name].shape == old[name].shape
    }
    with scratch_in(path.parent) as staged:
        write_safetensors(staged / path.name, tensors, {"strides": json.dumps(strides)} if strides else {})
        del old, tensors  # which are in the file that is to be replaced
        (staged / path.name).replace(path)


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and is_ordinary(value) and value.dtype in DTYPES
