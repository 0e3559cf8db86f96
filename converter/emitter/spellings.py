"""The ops whose schema gives a wrong or an ugly spelling.

A row is Python in which the op's arguments stand by name, or by position as `_0`, `_1`. A keyword
is left out where it has its default. A row applies only if every argument that it does not show
has the value in `when`, or else its default; otherwise the next row does, and then the schema.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from passes.standard_layers import UPSAMPLE_MODES


@dataclass(frozen=True)
class Spelling:
    code: str
    when: dict[str, Any] = field(default_factory=dict)


# Arguments that change no result.
IGNORED = {"cudnn_enable", "cudnn_enabled", "implicit"}

# Ops that read better as `x.op(...)` than as `torch.op(x, ...)`.
METHODS = set(
    """abs all amax amin any argmax argmin argsort ceil chunk clamp clone contiguous cos cumsum detach dequantize exp expand
    expand_as flatten flip floor gather index_select int_repr is_floating_point log log_softmax masked_fill max mean min movedim narrow neg
    nonzero numel permute prod reciprocal repeat repeat_interleave reshape reshape_as round rsqrt scatter sin softmax sort
    sqrt squeeze std sum t topk transpose tril triu type_as unbind unflatten unfold unsqueeze var view view_as""".split()
)

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "remainder": "%", "__and__": "&", "__or__": "|", "__xor__": "^",
              "__lshift__": "<<", "__rshift__": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}  # fmt: skip
_RANKS = (1, 2, 3)
_CONV = "input, weight, bias=bias, stride=stride, padding=padding"
_POOL = "self, kernel_size, stride=stride, padding=padding"
_AFFINE = "weight=weight, bias=bias, eps=eps"
_COPY = "non_blocking=non_blocking, copy=copy, memory_format=memory_format"
_CASTS = ("float", "double", "half", "bfloat16", "long", "int", "bool")

_TENSOR_ROWS: list[tuple[str, str] | tuple[str, str, dict[str, Any]]] = [
    *((f"{op}.{overload}", f"self {sign} other") for op, sign in _OPERATORS.items() for overload in ("Tensor", "Scalar")),
    ("rsub.Scalar", "other - self"),
    ("floor_divide", "self // other"),
    ("floor_divide.Scalar", "self // other"),
    ("matmul", "self @ other"),
    ("neg", "-self"),
    ("bitwise_not", "~self"),
    ("pow.Tensor_Scalar", "self ** exponent"),
    ("pow.Tensor_Tensor", "self ** exponent"),
    ("pow.Scalar", "torch.pow(self, exponent)"),
    ("size.int", "self.size(dim)"),
    ("size", "self.shape"),
    ("dict", "{}"),
    ("len.Tensor", "len(t)"),
    ("numpy_T", "self.T"),
    ("numpy_T.a", "self.T"),
    *((f"{name}{overload}", f"self.{name}") for name in ("mT", "mH", "real", "imag") for overload in ("", ".a")),
    ("matrix_H", "self.H"),
    ("matrix_H.a", "self.H"),
    ("alias", "self[...]"),
    ("lift_fresh", "self"),
    ("view", "self.view(*size)"),
    ("reshape", "self.reshape(*shape)"),
    ("expand", "self.expand(*size)"),
    ("permute", "self.permute(*dims)"),
    ("repeat", "self.repeat(*repeats)"),
    ("flip", "self.flip(*dims)"),
    ("flatten.using_ints", "self.flatten()"),
    ("flatten.using_ints", "self.flatten(start_dim)"),
    ("flatten.using_ints", "self.flatten(start_dim, end_dim)"),
    ("softmax.int", "self.softmax(dim=dim, dtype=dtype)"),
    ("log_softmax.int", "self.log_softmax(dim=dim, dtype=dtype)"),
    *((kind, "self.split(_1, dim=dim)") for kind in ("split.Tensor", "split.sizes", "split", "split_with_sizes")),
    *(("to.dtype", f"self.{cast}()", {"dtype": getattr(torch, cast)}) for cast in _CASTS),
    ("to.dtype", f"self.to(dtype, {_COPY})"),
    ("to.device", f"self.to(device, dtype, {_COPY})"),
    ("to.other", f"self.to(other, {_COPY})"),
    ("to.prim_Device", "self.to(device)"),
    ("to.dtype_layout", f"self.to(device=device, dtype=dtype, {_COPY})"),
    ("to.prim_Device", "self.to(device=device, dtype=dtype, non_blocking=non_blocking, copy=copy)"),
    ("to.prim_dtype", "self.to(dtype=dtype, non_blocking=non_blocking, copy=copy)"),
    ("einsum", "torch.einsum(equation, *tensors)"),
    ("meshgrid", 'torch.meshgrid(*tensors, indexing="ij")'),
    ("meshgrid.indexing", "torch.meshgrid(*tensors, indexing=indexing)"),
    ("broadcast_tensors", "torch.broadcast_tensors(*tensors)"),
    ("block_diag", "torch.block_diag(*tensors)"),
    ("cartesian_prod", "torch.cartesian_prod(*tensors)"),
    *((f"atleast_{n}d", f"torch.atleast_{n}d(self)") for n in _RANKS),
    *((f"atleast_{n}d.Sequence", f"torch.atleast_{n}d(tensors)") for n in _RANKS),
    ("tensordot", "torch.tensordot(self, other, dims=(dims_self, dims_other))"),
    ("cdist", "torch.cdist(x1, x2, p=p)"),
    ("cdist", 'torch.cdist(x1, x2, p=p, compute_mode="use_mm_for_euclid_dist")', {"compute_mode": 1}),
    ("cdist", 'torch.cdist(x1, x2, p=p, compute_mode="donot_use_mm_for_euclid_dist")', {"compute_mode": 2}),
    (
        "stft",
        "torch.stft(self, n_fft, hop_length=hop_length, win_length=win_length, window=window, center=False, "
        "normalized=normalized, onesided=onesided, return_complex=return_complex, align_to_window=align_to_window)",
    ),
    (
        "istft",
        "torch.istft(self, n_fft, hop_length=hop_length, win_length=win_length, window=window, center=center, "
        "normalized=normalized, onesided=onesided, length=length, return_complex=return_complex)",
    ),
    *((f"conv{n}d{mode}", f"F.conv{n}d({_CONV}, dilation=dilation, groups=groups)") for n in _RANKS for mode in ("", ".padding")),
    *(
        (f"conv_transpose{n}d{'' if n == 1 else '.input'}",
         f"F.conv_transpose{n}d({_CONV}, output_padding=output_padding, groups=groups, dilation=dilation)")
        for n in _RANKS
    ),
    ("min.other", "torch.minimum(self, other)"),
    ("max.other", "torch.maximum(self, other)"),
    ("linear", "F.linear(input, weight)"),
    ("linear", "F.linear(input, weight, bias)"),
    ("embedding", "F.embedding(indices, weight, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)"),
    ("embedding", "F.embedding(indices, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)"),
    ("pad", "F.pad(self, pad, mode=mode, value=value)"),
    *((f"max_pool{n}d", f"F.max_pool{n}d({_POOL}, dilation=dilation, ceil_mode=ceil_mode)") for n in _RANKS),
    *(
        (f"max_pool{n}d_with_indices", f"F.max_pool{n}d({_POOL}, dilation=dilation, ceil_mode=ceil_mode, return_indices=True)")
        for n in _RANKS
    ),
    *((f"adaptive_avg_pool{n}d", f"F.adaptive_avg_pool{n}d(self, output_size)") for n in _RANKS),
    *((f"adaptive_max_pool{n}d", f"F.adaptive_max_pool{n}d(self, output_size, return_indices=True)") for n in _RANKS),
    *(
        (op, f'F.interpolate(input, size=output_size, scale_factor=scale_factors, mode="{mode}"{corners})')
        for op, mode in UPSAMPLE_MODES.items()
        for corners in ["" if "nearest" in mode else ", align_corners=align_corners"]
    ),
    *(
        (f"_upsample_{mode}2d_aa.vec", f'F.interpolate(input, size=output_size, scale_factor=scale_factors, mode="{mode}", '
         "align_corners=align_corners, antialias=True)")
        for mode in ("bilinear", "bicubic")
    ),
    *(
        ("grid_sampler", f'F.grid_sample(input, grid, mode="{mode}", padding_mode="{border}", align_corners=align_corners)',
         {"interpolation_mode": mode_number, "padding_mode": border_number})
        for mode_number, mode in enumerate(("bilinear", "nearest", "bicubic"))
        for border_number, border in enumerate(("zeros", "border", "reflection"))
    ),
    ("affine_grid_generator", "F.affine_grid(theta, size, align_corners=align_corners)"),
    ("im2col", "F.unfold(self, kernel_size, dilation=dilation, padding=padding, stride=stride)"),
    ("col2im", "F.fold(self, output_size, kernel_size, dilation=dilation, padding=padding, stride=stride)"),
    ("batch_norm", f"F.batch_norm(input, running_mean, running_var, training=training, momentum=momentum, {_AFFINE})"),
    (
        "instance_norm",
        "F.instance_norm(input, running_mean=running_mean, running_var=running_var, use_input_stats=use_input_stats, "
        f"momentum=momentum, {_AFFINE})",
    ),
    ("layer_norm", f"F.layer_norm(input, normalized_shape, {_AFFINE})"),
    ("group_norm", f"F.group_norm(input, num_groups, {_AFFINE})"),
    ("rms_norm", "F.rms_norm(input, normalized_shape, weight=weight, eps=eps)"),
    ("dropout", "F.dropout(input, p, training=train)"),
    ("dropout_", "F.dropout(self, p, training=train, inplace=True)"),
    ("log_sigmoid", "F.logsigmoid(self)"),
    ("sigmoid", "torch.sigmoid(self)"),
    ("tanh", "torch.tanh(self)"),
    *(
        (f"{name}{_}", f"F.{name}(self{options}{', inplace=True' * len(_)})")
        for name, options in {
            "relu": "", "relu6": "", "selu": "", "silu": "", "mish": "", "hardswish": "", "hardsigmoid": "",
            "leaky_relu": ", negative_slope=negative_slope", "elu": ", alpha=alpha", "celu": ", alpha=alpha",
            "hardtanh": ", min_val=min_val, max_val=max_val", "threshold": ", threshold, value",
        }.items()
        for _ in ("", "_")
    ),
    ("glu", "F.glu(self, dim=dim)"),
    *(
        (op, f'F.{name}(self, target{options}, reduction="{reduction}")', {"reduction": number})
        for op, name, options in [
            ("mse_loss", "mse_loss", ""),
            ("l1_loss", "l1_loss", ""),
            ("smooth_l1_loss", "smooth_l1_loss", ", beta=beta"),
            ("huber_loss", "huber_loss", ", delta=delta"),
            ("soft_margin_loss", "soft_margin_loss", ""),
            ("multilabel_margin_loss", "multilabel_margin_loss", ""),
            ("multi_margin_loss", "multi_margin_loss", ", p=p, margin=margin, weight=weight"),
            ("binary_cross_entropy", "binary_cross_entropy", ", weight=weight"),
            ("binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", ", weight=weight, pos_weight=pos_weight"),
            ("nll_loss_nd", "nll_loss", ", weight=weight, ignore_index=ignore_index"),
            ("cross_entropy_loss", "cross_entropy", ", weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing"),
        ]
        for number, reduction in enumerate(("none", "mean", "sum"))
    ),
    ("Int.Tensor", "int(a)"),
    ("IntImplicit", "int(a)"),
    ("Float.Tensor", "float(a)"),
    ("FloatImplicit", "float(a)"),
    ("Bool.Tensor", "bool(a)"),
    ("Complex.Tensor_Tensor", "complex(a, b)"),
    ("ComplexImplicit", "complex(a)"),
    ("ScalarImplicit", "a.item()"),
    *(
        (f"{maker}{overload}", f"torch.{maker}(_0, dtype=dtype, device=device{more})")
        for maker, more in [("tensor", ", requires_grad=requires_grad"), ("as_tensor", "")]
        for overload in ("", ".int", ".float", ".bool", ".complex", ".list")
    ),
]  # fmt: skip

_PRIM_ROWS: list[tuple[str, str]] = [
    *(
        (name, f"a.{name}")
        for name in ("device", "dtype", "layout", "shape", "data", "grad", "requires_grad", "is_cuda", "is_cpu", "is_meta",
                     "is_sparse", "is_quantized", "is_nested", "is_mkldnn", "is_mps", "is_xpu", "itemsize", "nbytes")
    ),
    ("NumToTensor.bool", "torch.tensor(a)"),
    ("NumToTensor.Scalar", "torch.tensor(a)"),
]  # fmt: skip

SPELLINGS: dict[str, list[Spelling]] = {}
for _namespace, _rows in (("aten", _TENSOR_ROWS), ("prim", _PRIM_ROWS)):
    for _op, *_spelling in _rows:
        SPELLINGS.setdefault(f"{_namespace}::{_op}", []).append(Spelling(*_spelling))  # type: ignore[arg-type]

_MATH = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh degrees erf erfc exp expm1 fabs factorial floor fmod
    frexp gamma isfinite isinf isnan ldexp lgamma log log10 log1p modf radians sin sinh sqrt tan tanh""".split()
_METHODS_OF_BUILTINS = """append capitalize center clear copy count endswith expandtabs extend find get index insert isalnum
    isalpha isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust lower lstrip
    partition pop popitem remove replace reverse rfind rindex rjust rpartition rsplit rstrip setdefault split splitlines
    startswith strip swapcase title update upper zfill""".split()

# Python's own operations on numbers, strings, lists and dicts, by name without the overload.
# `...` stands for the further arguments, up to the last that differs from its default.
BUILTINS: dict[str, str] = {
    **{f"aten::{op}": f"_0 {sign} _1" for op, sign in _OPERATORS.items()},
    **{f"aten::{name}": f"math.{name}(_0, ...)" for name in _MATH},
    **{f"aten::{name}": f"_0.{name}(...)" for name in _METHODS_OF_BUILTINS},
    **{f"aten::{name}": f"list(_0.{name}())" for name in ("keys", "values", "items")},
    **{
        f"aten::{name}": f"{name}(_0, ...)"
        for name in "all any bin chr dict divmod hash hex len list oct ord sorted str sum".split()
    },
    **{f"prim::{name}": f"{name}(_0, ...)" for name in ("abs", "id", "max", "min")},
    "aten::Int": "int(_0)",
    "aten::Float": "float(_0)",
    "aten::Bool": "bool(_0)",
    "aten::Complex": "complex(_0, ...)",
    "aten::floordiv": "_0 // _1",
    "aten::neg": "-_0",
    "aten::pow": "_0 ** _1",
    "aten::round": "float(round(_0))",
    "aten::__not__": "not _0",
    "aten::__is__": "_0 is _1",
    "aten::__isnot__": "_0 is not _1",
    "aten::__contains__": "_1 in _0",
    "aten::__getitem__": "_0[_1]",
    "aten::_set_item": "_0[_1] = _2",
    "aten::Delete": "del _0[_1]",
    "aten::add_": "_0.extend(_1)",
    "aten::sort": "_0.sort(reverse=_1)",
    "aten::slice": "_0[_1:_2:_3]",
    "aten::__range_length": "len(range(_0, _1, _2))",
    "aten::__derive_index": "_1 + _0 * _2",
    "aten::_unwrap_optional": "_0",
    "aten::device": "torch.device(_0, ...)",
    "aten::warn": "warnings.warn(_0, stacklevel=2)",
    "aten::percentFormat": "_0 % (*_1,)",
    "aten::is_grad_enabled": "torch.is_grad_enabled()",
    "aten::set_grad_enabled": "torch.set_grad_enabled(_0)",
    "aten::is_autocast_enabled": "torch.is_autocast_enabled()",
    "aten::is_autocast_cpu_enabled": 'torch.is_autocast_enabled("cpu")',
    "aten::manual_seed": "torch.manual_seed(_0)",
    "prim::TupleIndex": "_0[_1]",
    "prim::EnumName": "_0.name",
    "prim::EnumValue": "_0.value",
    "prim::Print": "print(*_0)",
    "prim::type": "_0.type",
    "prim::index": "_0.index",
}
