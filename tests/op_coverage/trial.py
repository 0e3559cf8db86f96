"""Put one TorchScript module through unjit, and compare the result with the reloaded source.

The comparison shares no code with unjit's verifier.
"""

import importlib.util
import io
import re
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

import unjit


@dataclass
class Outcome:
    """`status` is `agrees`, `refused`, `fails` (an exception), `differs`, or `unusable` (TorchScript's own fault)."""

    status: str
    detail: str = ""
    code: str = ""

    @property
    def raw_ops(self):
        return sorted(set(re.findall(r"torch\.ops\.\w+\.(\w+)", self.code)))


def reloaded(script):
    return torch.jit.load(io.BytesIO(script.save_to_buffer()))


def copied(args):
    """With the same strides, offsets and surrounding memory, which `as_strided` can read."""

    def copy(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.clone()
        memory = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map_only(torch.Tensor, copy, args)


def observe(function, args, optimized=False):
    """The result, and the arguments afterwards."""
    args = copied(args)
    torch.default_generator.manual_seed(0)
    with torch.no_grad(), torch.jit.optimized_execution(optimized):
        return function(*args), args


def difference(got, expected, values=True, where="result"):
    """None if types, structure and every bit agree. Any NaN equals any other."""
    if isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor):
        forms = [(t.dtype, tuple(t.shape), t.layout) for t in (got, expected)]
        if forms[0] != forms[1]:
            return f"{where}: {forms[0]} instead of {forms[1]}"
        return f"{where}: other values" if values and not torch.equal(_bits(got), _bits(expected)) else None
    if isinstance(expected, (torch.dtype, torch.layout)) or isinstance(got, (torch.dtype, torch.layout)):
        return None if _as_number(got) == _as_number(expected) else f"{where}: {got} instead of {expected}"
    if _kind(got) is not _kind(expected):
        return f"{where}: {type(got).__name__} instead of {type(expected).__name__}"
    if isinstance(expected, dict):
        got, expected = list(got.items()), list(expected.items())
    if isinstance(expected, (list, tuple)):
        if len(got) != len(expected):
            return f"{where}: {len(got)} items instead of {len(expected)}"
        found = (difference(*pair, values, f"{where}[{i}]") for i, pair in enumerate(zip(got, expected, strict=True)))
        return next(filter(None, found), None)
    return None if repr(got) == repr(expected) else f"{where}: {got!r} instead of {expected!r}"


def _kind(value):
    return tuple if isinstance(value, (tuple, PackedSequence)) else type(value)


@torch.jit.script
def _number_of(value: int) -> int:
    return value


def _as_number(value):
    """TorchScript returns a dtype or a layout as its number."""
    return value if isinstance(value, int) else _number_of(value)


def _bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.double()
    return torch.where(tensor.isnan(), torch.nan, tensor).contiguous().view(torch.int64)


def convert(script, args, method="forward"):
    """The generated module and its code."""
    with tempfile.TemporaryDirectory() as scratch:
        path, folder = Path(scratch, "model.pt"), Path(scratch, "model")
        torch.jit.save(script, str(path))
        unjit.convert(path, folder, examples=[{method: copied(args)}], verify=False)
        spec = importlib.util.spec_from_file_location("model", folder / "model.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.load(), (folder / "model.py").read_text()


def trial(script, args, method="forward", values=True):
    """`values` is False for results whose memory is not initialised."""
    try:
        source = reloaded(script)
        expected = observe(getattr(source, method), args)
    except Exception as error:
        return Outcome("unusable", _last_line(error))
    code = ""
    try:
        model, code = convert(script, args, method)
        got = observe(getattr(model, method), args)
    except unjit.UnsupportedError as error:
        return Outcome("refused", " ".join(error.details))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome("fails", f"{_last_line(error)} ({Path(place.filename).name}: {place.line})", code)
    fault = difference(got, expected, values)
    # TorchScript's two executors promote a traced number differently. The optimising one does it as the author's code.
    if fault and not difference(got, observe(getattr(reloaded(script), method), args, optimized=True), values):
        fault = None
    if not fault and set(model.state_dict()) != set(source.state_dict()):
        fault = "other keys in the state_dict"
    return Outcome("differs", fault, code) if fault else Outcome("agrees", code=code)


def _last_line(error):
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0 if isinstance(error, TypeError) else -1][:200]}"
