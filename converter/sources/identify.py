"""Tell what a file is from its content, without loading it."""

from __future__ import annotations

import pickletools
import re
import stat
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from unjit.converter.errors import InputError
from unjit.converter.wording import listed

Kind = Literal["torchscript", "exported", "onnx"]

_MAKE_ONE = "Load it into the model's own class, and give that to Python's unjit.convert(model, examples=[...])."
_AGAIN = "Download or copy it again."
_UNPACK = "Unpack it, and convert the model inside."
_FORMATS = "unjit reads TorchScript, exported programs (.pt2) and ONNX."
_ONNX = rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"  # the IR version, and the next field's number
_PICKLE_BYTES = 4_000_000  # enough of a pickle to tell what it holds

# What the first bytes match, what such a file is, and what to do with it.
_SIGNATURES: tuple[tuple[bytes, str, str], ...] = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the model that it points to", "Fetch it with: git lfs pull"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|\?xml|!--)",
        "a web page (HTML), not a model",
        "The download gave a page instead of the file. Use the link to the raw file.",
    ),
    (rb".{4}\0{4}\s*\{", "a safetensors file, which holds weights and no code", _MAKE_ONE),
    (rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", "a checkpoint in torch.save's legacy format", _MAKE_ONE),
    (rb"\x80[\x02-\x05]", "a Python pickle, not TorchScript", _MAKE_ONE),
    (
        rb".{4}PTMF",
        "a lite-interpreter model in flatbuffer form, which holds bytecode and no TorchScript source",
        "Convert the file that it was made from, or save it without _use_flatbuffer.",
    ),
    (rb".{4}ET\d\d", "an ExecuTorch program", "Convert the .pt2 that it was made from."),
    (rb".{4}TFL3", "a LiteRT (TensorFlow Lite) model", _FORMATS),
    (rb"GGUF", "a GGUF file, which holds weights and no code", _FORMATS),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", _FORMATS),
    (rb"\x93NUMPY", "a NumPy array, not a model", "To use it as an input, pass it with --input."),
    (rb"7767517\s", "an ncnn or pnnx graph", "Convert the TorchScript file that it was made from."),
    (rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar", "a compressed file or archive", _UNPACK),
    (rb"\0{64}", "damaged: it starts with nothing but zeros, as an incomplete download does", _AGAIN),
    (rb"\s*[\[{]\s*[\"{]", "JSON text, not a model", "If it is a server's answer, the download failed."),
    (rb"[\t\n\r -~]+\Z", "a text file, not a model", "Give the file that torch.jit.save wrote."),
)


def identify(path: Path) -> Kind:
    """The kind of model in the file. Anything else is refused, with what it is and what to do next."""
    head = _first_bytes(path)
    if not head:
        raise InputError(f"{path} is empty (0 bytes)", _AGAIN)
    if head.startswith(b"PK"):
        return _identify_archive(path)
    for pattern, what, advice in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            raise InputError(f"{path} is {what}", advice)
    if re.match(_ONNX, head):
        return "onnx"
    raise InputError(
        f"{path} is not a TorchScript file, nor a .pt2, nor ONNX, nor anything else that unjit knows",
        f"It starts with the bytes {head[:8].hex(' ')}. A file from torch.jit.save is a zip archive.",
    )


def _first_bytes(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise InputError(f"{path} is a folder", "Give the model file itself.")
        if not stat.S_ISREG(mode):
            raise InputError(f"{path} is not a regular file", "Save the model to a file first.")
        with path.open("rb") as file:
            return file.read(512)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _identify_archive(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            inner = {name.partition("/")[2]: name for name in names}
            has_code = any(name.startswith("code/") for name in inner)
            if "data.pkl" in inner and (has_code or "constants.pkl" in inner):
                return "torchscript"
            pickled = b""
            if "data.pkl" in inner:
                with archive.open(inner["data.pkl"]) as file:
                    pickled = file.read(_PICKLE_BYTES)
    except Exception as error:  # zipfile has no one class for what a damaged archive makes it raise
        raise InputError(f"{path} is a zip archive that is truncated or damaged", _AGAIN) from error
    if pickled:
        raise _saved_object(path, pickled)
    if "archive_format" in inner or any(name.endswith("serialized_exported_program.json") for name in names):
        return "exported"
    if "model.json" in inner and has_code:
        raise InputError(
            f"{path} is TorchScript from before torch 1.3, which today's torch does not load",
            "Load it and save it again with a torch between 1.3 and 1.13.",
        )
    if has_code and "version" in inner:
        raise InputError(f"{path} is a damaged TorchScript archive: its data.pkl is missing", _AGAIN)
    if names and all(name.endswith(".npy") for name in names):
        raise InputError(f"{path} holds NumPy arrays, not a model", "To use them as inputs, pass it with --example.")
    models = [name for name in names if re.search(r"(?i)\.(pt|pth|ptl|jit|ts|torchscript)$", name)]
    raise InputError(f"{path} is a zip archive of other files: {listed(models or names) or 'none'}", _UNPACK)


def _saved_object(path: Path, pickled: bytes) -> InputError:
    """Tell a whole module from weights by the words in the pickle, which is never run."""
    words = set()
    with suppress(ValueError):  # where the excerpt ends
        for _, argument, _ in pickletools.genops(pickled):
            if isinstance(argument, str):
                words.add(argument)
    if {"_modules", "_parameters"} <= words:
        return InputError(
            f"{path} is a pickled Python module from torch.save, not TorchScript: its code is not in the file",
            "If you trust it, torch.load it beside its code, and give the module to Python's unjit.convert.",
        )
    return InputError(f"{path} is a checkpoint or state_dict from torch.save: tensors and no code", _MAKE_ONE)
