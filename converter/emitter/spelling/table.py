"""The ops whose schema gives a wrong or an ugly spelling.

A row is Python in which the op's arguments stand by name, or by position as `_0`, `_1`. A keyword
is left out where it has its default. A row applies only if every argument that it does not show
has its default, and if those in `when` have the value given there or pass the test given there.
Otherwise the next row does, and then the schema.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any, TypeAlias

import torch

from unjit.passes.ops.indexing import BAG_MODES
from unjit.passes.ops.losses import REDUCTIONS
from unjit.passes.ops.resizing import UPSAMPLE_MODES


@dataclass(frozen=True)
class Spelling:
    code: str
    when: dict[str, Any] = field(default_factory=dict)
    gives: tuple[int, ...] | None = None  # which of the op's results, if not all


# The op, and the fields of a `Spelling`.
Row: TypeAlias = tuple[str, str] | tuple[str, str, dict[str, Any]] | tuple[str, str, dict[str, Any], tuple[int, ...]]


def table(namespace: str, rows: list[Row]) -> dict[str, list[Spelling]]:
    spellings: dict[str, list[Spelling]] = {}
    for row in rows:
        spellings.setdefault(f"{namespace}::{row[0]}", []).append(Spelling(*row[1:]))
    return spellings


def _survives_float32(arg: Any) -> bool:
    return isinstance(arg, float) and torch.tensor(arg, dtype=torch.float32).item() == arg


def _may_lose_digits(arg: Any) -> bool:
    """Whether a list may hold a float that float32 cannot."""
    if type(arg) in (tuple, list):
        return any(map(_may_lose_digits, arg))
    if isinstance(arg, float):
        return not _survives_float32(arg)
    return re.fullmatch(r"(list\[)*float\]*", str(getattr(arg, "type", ""))) is not None


def _is_list_of(item: str) -> Callable[[Any], bool]:
    def test(arg: Any) -> bool:
        if type(arg) is tuple:
            return bool(arg) and all(map(test, arg))
        return re.fullmatch(rf"(list\[)+{item}\]+", str(getattr(arg, "type", ""))) is not None

    return test


def _has_type(python_type: type) -> Callable[[Any], bool]:
    return lambda arg: type(arg) is python_type or str(getattr(arg, "type", "")) == python_type.__name__


def _from_numbers(maker: str) -> list[Row]:
    """TorchScript rounds floats to float32 whatever dtype is asked for, and knows the dtype of an empty list."""
    code = f"torch.{maker}(_0, dtype=dtype, device=device{', requires_grad=requires_grad' * (maker == 'tensor')})"
    from_list = "tensor" if maker == "tensor" else "as_tensor.list"
    is_exact: list[dict[str, Any]] = [{"dtype": None}, {"dtype": torch.float32}, {"t": _survives_float32}]
    return [
        *((f"{maker}.float", code, when) for when in is_exact),
        (f"{maker}.float", f"torch.{maker}(t, device=device).to(dtype=dtype)"),
        *((from_list, code, {"data": _may_lose_digits, "dtype": dtype}) for dtype in (None, torch.float32)),
        (from_list, f"torch.{maker}(data, device=device).to(dtype=dtype)", {"data": _may_lose_digits}),
        (from_list, code.replace("=dtype", "=torch.int64"), {"data": _is_list_of("int")}),
        (from_list, code.replace("=dtype", "=torch.bool"), {"data": _is_list_of("bool")}),
        *((kind, code) for kind in (from_list, f"{maker}.int", f"{maker}.bool")),
    ]


# Arguments that change no result.
IGNORED = {"cudnn_enable", "cudnn_enabled", "implicit"}

# Ops that read better as `x.op(...)` than as `torch.op(x, ...)`.
METHODS = {
    "abs", "all", "amax", "amin", "any", "argmax", "argmin", "argsort", "ceil", "chunk", "clamp", "clamp_max",
    "clamp_min", "clone", "contiguous", "cos", "cumsum", "dequantize", "detach", "exp", "expand", "expand_as",
    "flatten", "flip", "floor", "gather", "index_select", "int_repr", "is_floating_point", "log", "log_softmax",
    "masked_fill", "max", "mean", "min", "movedim", "narrow", "neg", "nonzero", "numel", "permute", "prod",
    "reciprocal", "repeat", "repeat_interleave", "reshape", "reshape_as", "round", "rsqrt", "scatter", "sin", "softmax",
    "sort", "sqrt", "squeeze", "std", "sum", "t", "topk", "transpose", "tril", "triu", "type_as", "unbind", "unflatten",
    "unfold", "unsqueeze", "var", "view", "view_as",
}  # fmt: skip

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "remainder": "%", "__and__": "&", "__or__": "|", "__xor__": "^",
    "__lshift__": "<<", "__rshift__": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_RANKS = (1, 2, 3)
_CONV = "input, weight, bias=bias, stride=stride, padding=padding"
_POOL = "self, kernel_size, stride=stride, padding=padding"
_AFFINE = "weight=weight, bias=bias, eps=eps"
_COPY = "non_blocking=non_blocking, copy=copy, memory_format=memory_format"
_CASTS = ("float", "double", "half", "bfloat16", "long", "int", "bool")

_STFT = "self, n_fft, hop_length=hop_length, win_length=win_length, window=window"
_SPECTRUM = "normalized=normalized, onesided=onesided, return_complex=return_complex"
_BAG = "scale_grad_by_freq=scale_grad_by_freq, sparse=sparse, per_sample_weights=per_sample_weights"
_LOSSES = [
    ("mse_loss", "mse_loss(self, target"),
    ("l1_loss", "l1_loss(self, target"),
    ("smooth_l1_loss", "smooth_l1_loss(self, target, beta=beta"),
    ("huber_loss", "huber_loss(self, target, delta=delta"),
    ("soft_margin_loss", "soft_margin_loss(self, target"),
    ("multilabel_margin_loss", "multilabel_margin_loss(self, target"),
    ("multi_margin_loss", "multi_margin_loss(self, target, p=p, margin=margin, weight=weight"),
    ("binary_cross_entropy", "binary_cross_entropy(self, target, weight=weight"),
    ("binary_cross_entropy_with_logits",
     "binary_cross_entropy_with_logits(self, target, weight=weight, pos_weight=pos_weight"),
    ("nll_loss_nd", "nll_loss(self, target, weight=weight, ignore_index=ignore_index"),
    ("cross_entropy_loss",
     "cross_entropy(self, target, weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing"),
    ("kl_div", "kl_div(self, target, log_target=log_target"),
    ("poisson_nll_loss", "poisson_nll_loss(input, target, log_input=log_input, full=full, eps=eps"),
    ("hinge_embedding_loss", "hinge_embedding_loss(self, target, margin=margin"),
    ("cosine_embedding_loss", "cosine_embedding_loss(input1, input2, target, margin=margin"),
    ("margin_ranking_loss", "margin_ranking_loss(input1, input2, target, margin=margin"),
    ("triplet_margin_loss", "triplet_margin_loss(anchor, positive, negative, margin=margin, p=p, eps=eps, swap=swap"),
    *((f"ctc_loss.{overload}", "ctc_loss(_0, _1, _2, _3, blank=blank, zero_infinity=zero_infinity")
      for overload in ("IntList", "Tensor")),
]  # fmt: skip

_TENSOR_ROWS: list[Row] = [
    *((f"{op}.{other}", f"self {sign} other") for op, sign in OPERATORS.items() for other in ("Tensor", "Scalar")),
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
    ("len.Tensor", "len(t)"),
    ("numpy_T", "self.T"),
    ("numpy_T.a", "self.T"),
    *((kind, f"self.{kind.removesuffix('.a')}") for kind in ("mT", "mT.a", "mH", "mH.a", "real", "imag")),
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
    ("einsum.sublist", "torch.einsum(a, *rest)"),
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
    ("stft", f"torch.stft({_STFT}, center=False, {_SPECTRUM}, align_to_window=align_to_window)"),
    ("stft.center", f"torch.stft({_STFT}, center=center, pad_mode=pad_mode, {_SPECTRUM})"),
    ("istft", f"torch.istft({_STFT}, center=center, {_SPECTRUM}, length=length)"),
    ("min.other", "torch.minimum(self, other)"),
    ("max.other", "torch.maximum(self, other)"),
    ("norm.Scalar", "self.norm(p)"),
    ("norm.ScalarOpt_dtype", "self.norm(p, dtype=dtype)"),
    ("norm.ScalarOpt_dim", "self.norm(p, dim=dim, keepdim=keepdim)"),
    ("norm.ScalarOpt_dim_dtype", "self.norm(p, dim=dim, keepdim=keepdim, dtype=dtype)"),
    ("frobenius_norm.dim", "self.norm(2, dim=dim, keepdim=keepdim)"),
    ("arange.start_step", "torch.arange(start, end, step, dtype=dtype, device=device)"),  # a step of 1.0 gives floats
    ("is_contiguous.memory_format", "self.is_contiguous(memory_format=memory_format)"),
    ("_no_grad_zero_", "nn.init.zeros_(tensor)"),
    ("_no_grad_fill_", "nn.init.constant_(tensor, val)"),
    ("_no_grad_normal_", "nn.init.normal_(tensor, mean, std)"),
    ("_no_grad_uniform_", "nn.init.uniform_(tensor, a, b)"),
    ("nonzero_numpy", "self.nonzero(as_tuple=True)"),
    ("uniform_", "self.uniform_()"),
    ("uniform_", "self.uniform_(_1, _2)"),
    ("_shape_as_tensor", "torch.tensor(self.shape, dtype=torch.int64)"),
    ("_sparse_mm", "torch.sparse.mm(sparse, dense)"),
    ("_sparse_mm.reduce", "torch.sparse.mm(sparse, dense, reduce)"),
    ("sparse_sampled_addmm", "torch.sparse.sampled_addmm(self, mat1, mat2, beta=beta, alpha=alpha)"),
    *(
        (op, f"torch.{call}, return_inverse=return_inverse, return_counts=return_counts)",
         {"return_inverse": inverse, "return_counts": counts}, (0, *[1] * inverse, *[2] * counts))
        for op, call in [
            ("_unique2", "unique(self, sorted=sorted"),
            ("unique_dim", "unique(self, dim=dim, sorted=sorted"),
            ("unique_consecutive", "unique_consecutive(self, dim=dim"),
        ]
        for inverse, counts in product((False, True), repeat=2)
    ),
]  # fmt: skip

_FUNCTIONAL_ROWS: list[Row] = [
    *(
        (f"conv{n}d{overload}", f"F.conv{n}d({_CONV}, dilation=dilation, groups=groups)")
        for n, overload in product(_RANKS, ("", ".padding"))
    ),
    *(
        (f"conv_transpose{n}d{'' if n == 1 else '.input'}",
         f"F.conv_transpose{n}d({_CONV}, output_padding=output_padding, groups=groups, dilation=dilation)")
        for n in _RANKS
    ),
    ("linear", "F.linear(input, weight)"),
    ("linear", "F.linear(input, weight, bias)"),
    ("embedding", "F.embedding(indices, weight, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)"),
    ("embedding", "F.embedding(indices, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)"),
    *(
        (f"embedding_bag{overload}",
         f'F.embedding_bag(indices, weight, offsets, mode="{mode}", {_BAG}, '
         f"include_last_offset=include_last_offset{padding})", {"mode": number}, (0,))
        for overload, padding in [("", ""), (".padding_idx", ", padding_idx=padding_idx")]
        for number, mode in enumerate(BAG_MODES)
    ),
    ("pad", "F.pad(self, pad, mode=mode)", {"value": 0.0}),
    ("pad", "F.pad(self, pad, mode=mode, value=value)"),
    *((f"max_pool{n}d", f"F.max_pool{n}d({_POOL}, dilation=dilation, ceil_mode=ceil_mode)") for n in _RANKS),
    *(
        (f"max_pool{n}d_with_indices",
         f"F.max_pool{n}d({_POOL}, dilation=dilation, ceil_mode=ceil_mode, return_indices=True)")
        for n in _RANKS
    ),
    *((f"adaptive_avg_pool{n}d", f"F.adaptive_avg_pool{n}d(self, output_size)") for n in _RANKS),
    *((f"adaptive_max_pool{n}d", f"F.adaptive_max_pool{n}d(self, output_size)", {}, (0,)) for n in _RANKS),
    *((f"adaptive_max_pool{n}d", f"F.adaptive_max_pool{n}d(self, output_size, return_indices=True)") for n in _RANKS),
    *(
        (f"fractional_max_pool{n}d",
         f"F.fractional_max_pool{n}d(self, kernel_size, output_size, return_indices=True, _random_samples=_3)")
        for n in (2, 3)
    ),
    *(
        (op, f'F.interpolate(input, size=output_size, scale_factor=scale_factors, mode="{mode}"{corners})')
        for op, mode in UPSAMPLE_MODES.items()
        for corners in ["" if "nearest" in mode else ", align_corners=align_corners"]
    ),
    *(
        (f"_upsample_{mode}2d_aa.vec",
         f'F.interpolate(input, size=output_size, scale_factor=scale_factors, mode="{mode}", '
         "align_corners=align_corners, antialias=True)")
        for mode in ("bilinear", "bicubic")
    ),
    *(
        ("grid_sampler",
         f'F.grid_sample(input, grid, mode="{mode}", padding_mode="{border}", align_corners=align_corners)',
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
    *((name, f"F.{name}(input, p, training=train)") for name in ("alpha_dropout", "feature_alpha_dropout")),
    ("rrelu", "F.rrelu(self, lower=lower, upper=upper, training=training)"),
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
        (op, f'F.{call}, reduction="{reduction}")', {"reduction": number})
        for op, call in _LOSSES
        for number, reduction in enumerate(REDUCTIONS)
    ),
]  # fmt: skip

# Between tensors and Python's numbers.
_NUMBER_ROWS: list[Row] = [
    ("Int.Tensor", "int(a)"),
    ("IntImplicit", "int(a)"),
    ("Float.Tensor", "float(a)"),
    ("FloatImplicit", "float(a)"),
    ("Bool.Tensor", "bool(a)"),
    ("Complex.Tensor_Tensor", "complex(a, b)"),
    ("ComplexImplicit", "complex(a)"),
    ("ScalarImplicit", "a.item()"),
    *(row for maker in ("tensor", "as_tensor") for row in _from_numbers(maker)),
    ("as_tensor", "torch.as_tensor(data, dtype=dtype, device=device)"),
]

_PROPERTIES = (
    "device", "dtype", "layout", "data", "grad", "requires_grad", "itemsize", "nbytes", "is_cpu", "is_cuda", "is_meta",
    "is_mps", "is_xla", "is_xpu", "is_mkldnn", "is_nested", "is_quantized", "is_sparse", "is_sparse_csr",
)  # fmt: skip
_PRIM_ROWS: list[Row] = [
    *((name, f"a.{name}") for name in _PROPERTIES),
    ("abs", "abs(_0)"),
    ("NumToTensor.bool", "torch.tensor(a)"),
    ("NumToTensor.Scalar", "torch.tensor(a)", {"a": _has_type(int)}),
    ("NumToTensor.Scalar", "torch.tensor(a, dtype=torch.float64)", {"a": _has_type(float)}),
]

SPELLINGS = table("aten", [*_TENSOR_ROWS, *_FUNCTIONAL_ROWS, *_NUMBER_ROWS]) | table("prim", _PRIM_ROWS)
