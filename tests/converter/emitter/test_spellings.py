"""Every row of the table is run against its op."""

import ast
import math
import re

import pytest
import torch
import torch.nn.functional as F

from tests.op_coverage.trial import copied, difference, trial
from unjit.converter.emitter import syntax
from unjit.converter.emitter.spelling.spell import spell, spelling_of
from unjit.converter.emitter.spelling.table import SPELLINGS
from unjit.passes.ir import Op, Value
from unjit.passes.ir.schemas import arguments_of, defaults_of, encode_enum, kernel_of, schema_of
from unjit.passes.ir.traits import is_dispatched
from unjit.passes.ir.types import TENSOR

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rand(*shape):
    return torch.rand(shape) + 0.25


def image(rank, channels=4):
    return rand(2, channels, *[6] * rank) - 0.75


def integers(*shape, below=3):
    return torch.randint(1, below, shape)


def samples(name, rank):
    """Arguments for the ops whose name matches. A later entry overrides an earlier, and a list gives alternatives."""
    each = {name: (number,) * rank for name, number in [("kernel_size", 3), ("stride", 2), ("padding", 1)]}
    each |= {"dilation": (2,) * rank, "output_size": (2,) * rank}
    pair = {"input1": rand(3, 4), "input2": rand(3, 4)}
    entries = {
        "": {"self": rand(3, 4) - 0.75, "input": rand(3, 4), "other": rand(3, 4), "dim": 1, "keepdim": True}
        | {"a": rand(3, 4), "t": rand(3, 4), "dtype": torch.float64, "device": torch.device("cpu"), "copy": True}
        | {"eps": 0.1, "p": 0.25, "weight": rand(4), "bias": rand(4), "alpha": 0.5, "beta": 0.5, "margin": 0.5},
        r"^(add|r?sub)\.": {"alpha": 1},
        r"^__": {"self": integers(3, 4, below=9), "other": integers(3, 4)},
        r"\.Scalar$": {"other": 2},
        r"^matmul": {"other": rand(4, 2)},
        r"^bitwise_not": {"self": integers(3, 4)},
        r"^pow": {"self": rand(3, 4), "exponent": rand(3, 4)},
        r"^pow.Tensor_Scalar": {"exponent": 1.5},
        r"^pow.Scalar": {"self": 2},
        r"^(mH|matrix_H|real|imag)": {"self": torch.complex(rand(3, 4), rand(3, 4))},
        r"^(view|reshape)": {"size": (2, 6), "shape": (2, 6)},
        r"^(expand|repeat|permute|flip)": {"size": (2, 3, 4), "repeats": (2, 1), "dims": (1, 0)},
        r"^flatten": {"self": image(2), "start_dim": 1, "end_dim": 2},
        r"^split": {"split_size": (1, 3), "split_sizes": (1, 3)},
        r"^split.Tensor": {"split_size": 3},
        r"^to\.": {"self": rand(3, 4).double() * 3, "other": integers(1), "dtype": torch.int16},
        r"^to\.prim": {"copy": False},  # a copy with no dtype crashes TorchScript's kernel
        r"^(einsum|meshgrid|broadcast_t|block_diag|cartesian|atleast)": {"tensors": (rand(3), rand(3))}
        | {"equation": "i,j->ij", "indexing": "xy"},
        r"^tensordot": {"dims_self": (1,), "dims_other": (1,)},
        r"^cdist": {"x1": rand(3, 4), "x2": rand(5, 4), "p": 2.0},
        r"stft": {"self": rand(64), "n_fft": 16, "hop_length": 2, "win_length": 8, "window": rand(8)}
        | {"normalized": True, "onesided": False, "return_complex": True, "pad_mode": "constant"},
        r"^istft": {"self": torch.complex(rand(16, 9), rand(16, 9)), "length": 12},
        r"^(frobenius_)?norm": {"p": 3, "dim": (1,)},
        r"^arange": {"start": 1, "end": 7, "step": [1.0, 2]},
        r"^is_contiguous": {"self": image(2), "memory_format": [torch.channels_last, torch.contiguous_format]},
        r"^_no_grad": {"tensor": rand(3), "val": 2.0, "mean": 1.0, "std": 3.0, "a": 2.0, "b": 3.0},
        r"^uniform": {"from": 2.0, "to": 3.0},
        r"sparse": {"sparse": rand(3, 4).to_sparse_csr(), "dense": rand(4, 2), "reduce": "amax"}
        | {"self": rand(3, 2).to_sparse_csr(), "mat1": rand(3, 4), "mat2": rand(4, 2)},
        r"unique": {"self": integers(2, 9), "sorted": True},
        r"^conv": each | {"input": image(rank), "weight": rand(4, 4, *[2] * rank), "output_padding": (1,) * rank},
        r"^conv\dd.padding": {"padding": "same", "stride": (1,) * rank},
        r"^linear": {"weight": rand(4, 4)},
        r"^embedding": {"weight": rand(3, 4), "indices": integers(6), "offsets": torch.tensor([0, 2, 6])}
        | {"padding_idx": 1, "include_last_offset": True, "scale_grad_by_freq": False, "sparse": False}
        | {"per_sample_weights": None},
        r"^pad": {"pad": (1, 2), "value": 1.5},
        r"pool": each | {"self": image(rank), "ceil_mode": True, "random_samples": torch.rand(2, 4, rank)},
        r"upsample": {"input": image(rank), "output_size": [(9,) * rank, None], "scale_factors": [None, (1.7,) * rank]}
        | {"align_corners": [True, False]},
        r"grid": {"input": image(2), "grid": rand(2, 3, 3, 2), "theta": rand(2, 2, 3), "size": (2, 1, 3, 3)}
        | {"align_corners": [True, False]},
        r"^(im2col|col2im)": {"self": image(2), "kernel_size": (2, 3), "dilation": (1, 1), "padding": (1, 0)}
        | {"stride": (1, 2), "output_size": (2, 5)},
        r"^col2im": {"self": rand(1, 6, 6)},
        r"^(batch|instance|layer|group|rms)_norm": {"input": rand(2, 4, 4), "running_mean": rand(4)}
        | {"running_var": rand(4), "training": [True, False], "use_input_stats": [True, False], "momentum": 0.3}
        | {"cudnn_enabled": True, "normalized_shape": (4,), "num_groups": 2},
        r"dropout|rrelu": {"train": [True, False], "training": True, "lower": 0.2, "upper": 0.6},
        r"^(leaky|hardtanh|threshold)": {"negative_slope": 0.3, "min_val": -0.1, "max_val": 0.2, "threshold": 0.1}
        | {"value": 7.0},
        r"^glu": {"self": rand(2, 4), "dim": 0},
        r"loss|entropy|kl_div": {"self": torch.rand(3, 4), "target": torch.rand(3, 4), "delta": 0.2, **pair}
        | {"pos_weight": rand(4), "log_target": True, "log_input": False, "full": True, "swap": True, "p": 2}
        | {"anchor": rand(3, 4), "positive": rand(3, 4), "negative": rand(3, 4)},
        r"^(multi_margin|nll_loss|cross_entropy|cosine_emb)": {"target": torch.tensor([1, 1, 1]), "ignore_index": 2}
        | {"label_smoothing": 0.1},
        r"^multilabel": {"target": integers(3, 4)},
        r"^ctc": {"log_probs": rand(5, 2, 4).log_softmax(2), "targets": integers(2, 2), "blank": 3}
        | {"input_lengths": (5, 4), "target_lengths": (2, 1), "zero_infinity": True},
        r"^ctc_loss.Tensor": {"input_lengths": torch.tensor([5, 4]), "target_lengths": torch.tensor([2, 1])},
        r"^(Float|Bool|Complex|Scalar)": {"a": torch.tensor(2.5), "b": torch.tensor(1.5)},
        r"^Int": {"a": torch.tensor(2)},
        r"^as_tensor$": {"data": rand(3)},
        r"tensor.int": {"t": 3},
        r"tensor.bool|NumToTensor.bool": {"t": True, "a": True},
        r"tensor.float": {"t": [0.5, 0.1]},
        r"^abs": {"x": rand(3) - 1},
        r"^NumToTensor.Scalar": {"a": [3, 0.1]},
    }
    return {key: arg for pattern, args in entries.items() if re.search(pattern, name) for key, arg in args.items()}


class Variable(Value):
    """A value of the IR that knows what it holds."""

    def __init__(self, held):
        super().__init__(None, TENSOR)
        self.held = held


# `torch.ops` cannot call these, so they run in scripts, with the built-ins.
ONLY_IN_SCRIPTS = ("aten::tensor", "aten::as_tensor.list", "aten::einsum.sublist")


def calls_for(kind, row):
    """The calls that the row spells: with optional arguments at their default, at a sample, and each one alone."""
    name = kind.partition("::")[2]
    given = samples(name, int(next(iter(re.findall(r"(\d)d", name)), 2)))
    fixed = {key: wanted for key, wanted in row.when.items() if not callable(wanted)}
    names, defaults = [argument.name for argument in arguments_of(kind)], defaults_of(kind)
    optional = [key for key in names if key in defaults and key in given]
    shown = [key for key in optional if re.search(rf"\b({key}|_{names.index(key)})\b", row.code)]
    for chosen in ([], shown, *([key] for key in optional)):
        for turn in range(3):
            args = {}
            for key in names:
                arg = fixed[key] if key in fixed else defaults[key] if key in defaults.keys() - chosen else given[key]
                args[key] = arg[turn % len(arg)] if isinstance(arg, list) else arg
            op = Op(kind, {key: wrapped(arg) for key, arg in args.items()}, [TENSOR] * len(results_of(kind, row)))
            if spelling_of(op) is row:
                yield op


def results_of(kind, row):
    return row.gives or range(len(schema_of(kind).returns))


def wrapped(arg):
    return Variable(arg) if torch.is_tensor(arg) else tuple(map(wrapped, arg)) if type(arg) is tuple else arg


def held(arg):
    return copied(arg.held) if isinstance(arg, Variable) else list(map(held, arg)) if type(arg) is tuple else arg


def by_kernel(op):
    args = {key: held(arg) if is_dispatched(op.kind) else encode_enum(held(arg)) for key, arg in op.args.items()}
    keywords = {argument.name: args.pop(argument.name) for argument in arguments_of(op.kind) if argument.kwarg_only}
    torch.manual_seed(0)
    return kernel_of(op.kind)(*args.values(), **keywords)


def by_spelling(op):
    scope = {"torch": torch, "F": F, "nn": torch.nn, "math": math}

    def express(arg):
        if isinstance(arg, Variable):
            scope[name := f"x{len(scope)}"] = held(arg)
            return ast.Name(name)
        return syntax.list_of(map(express, arg)) if type(arg) is tuple else syntax.literal(arg)

    code = ast.unparse(spell(op, express))
    torch.manual_seed(0)
    return eval(code, scope), code


def flat(result):
    return list(result) if isinstance(result, (list, tuple)) else [result]


@pytest.mark.parametrize("kind", [kind for kind in SPELLINGS if kind not in ONLY_IN_SCRIPTS])
def test_each_row_computes_what_its_op_does(kind):
    for row in SPELLINGS[kind]:
        compared = 0
        for op in calls_for(kind, row):
            try:
                expected = flat(by_kernel(op))
            except (RuntimeError, ValueError):
                continue  # not every mix of samples and defaults is valid
            got, code = by_spelling(op)
            expected = [expected[index] for index in row.gives] if row.gives else expected
            assert difference(flat(got), expected) is None, code
            compared += 1
        assert compared, f"no sample runs {row.code}"


def spelled(function, *args, script=False):
    outcome = trial(torch.jit.script(function) if script else torch.jit.trace(function, args), args)
    assert outcome.status == "agrees", outcome.detail
    return outcome.code


def test_a_number_to_the_power_of_a_tensor():
    assert "torch.pow(2, x)" in spelled(lambda x: 2**x, rand(3))


def test_an_unset_dtype_that_is_not_the_default():
    def function(x):
        return torch.randint(0, 9, x.shape, dtype=None), torch.arange(0, 3, 1.0)

    spelled(function, rand(3), script=True)


def test_unique_gives_only_what_was_asked_for():
    code = spelled(lambda x: x.unique(return_counts=True), integers(9))
    assert "torch.unique(x, return_counts=True)" in code


def test_an_interpolation_to_a_size():
    assert "F.interpolate(x, size=(9, 9))" in spelled(lambda x: F.interpolate(x, (9, 9)), image(2))


def test_a_traced_normalize():
    assert "return F.normalize(x, p=1.0, dim=-1)" in spelled(lambda x: F.normalize(x, 1.0, -1), rand(3, 4))


def test_the_norm_of_another_tensor_is_no_normalize():
    def function(x, y):
        return x / y.norm(2, 1, True).clamp_min(1e-12).expand_as(x)

    assert "normalize" not in spelled(function, rand(3, 4), rand(3, 4))


def test_a_long_library_function_goes_by_its_name():
    def function(x):
        return F.normalize(x, dim=0)

    assert "F.normalize(x, dim=0)" in spelled(function, rand(3, 4), script=True)


def test_an_argument_that_is_named_like_a_keyword():
    def function(x):
        return x.uniform_(2.0, 3.0), x.random_(2, 9)

    assert "uniform_(2.0, 3.0)" in spelled(function, rand(3), script=True)


def test_a_scripted_embedding_is_not_rescaled_because_torchscript_drops_that():
    def function(indices, weight):
        return F.embedding_bag(indices, weight, max_norm=0.5)

    assert "F.embedding_bag(indices, weight, max_norm" not in spelled(function, integers(2, 3), rand(3, 4), script=True)
