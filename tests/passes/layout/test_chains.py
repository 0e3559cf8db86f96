"""Random chains, converted at one size, rank and dtype, and compared at others.

UNJIT_CHAINS=20000 makes it a long run.
"""

import io
import os

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from tests.passes.reading import program_of
from unjit.converter.emitter import emit
from unjit.passes.ir.lint import lint
from unjit.passes.pipeline import optimize

DTYPES = [
    torch.float32,
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.uint8,
    torch.bool,
]
BOUNDS = st.one_of(st.none(), st.integers(-4, 4), st.sampled_from([-100, 100, 2**32 + 5]))


def symmetric(x, axis, before, after):
    front = [x[(slice(None),) * axis + (slice(None, before),)].flip(axis)] if before else []
    back = [x[(slice(None),) * axis + (slice(-after, None),)].flip(axis)] if after else []
    return torch.cat([*front, x, *back], axis)


def take(x, step):
    name, *args = step
    if name == "pad":
        amounts, mode, fill = args
        if mode == "circular":  # beyond one turn around what is left of the axis, torch returns unwritten memory
            for axis, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
                if not torch.jit.is_tracing() and max(pair) > x.size(-1 - axis) + sum(min(n, 0) for n in pair):
                    raise RuntimeError("wraps more than once")
        padded = F.pad(x, amounts, mode, fill)
        if not torch.jit.is_tracing() and min(padded.shape) < 0:  # torch checks no crop of an empty tensor
            raise RuntimeError("crops more than there is")
        return padded
    if name == "slice":
        return x[(slice(None),) * args[0] + (slice(*args[1:]),)]
    if name == "symmetric":
        return symmetric(x, *args)
    return x.mT if name == "mT" else getattr(x, name)(*args)


def steps_at(rank):
    axis, amount = st.integers(0, rank - 1), st.sampled_from([0, 0, 1, 1, 2, 3, -1, -2])
    signed = st.integers(-rank, rank - 1)

    def amounts(axes):
        return st.sampled_from(axes).flatmap(lambda count: st.tuples(*[amount] * (2 * count)))

    fills = st.sampled_from([None, None, 0.0, -0.0, 1.0, 1.3, 7.0])
    constant = st.tuples(st.just("pad"), amounts(range(1, rank + 1)), st.just("constant"), fills)
    choices = [
        constant,
        constant,
        st.tuples(st.just("slice"), axis, BOUNDS, BOUNDS, st.sampled_from([1, 1, 1, 2, 3])),
        st.tuples(st.just("slice"), axis, st.integers(0, 3), st.sampled_from([None, -1, -2]), st.just(1)),
        st.tuples(st.just("narrow"), signed, st.integers(-3, 2), st.integers(1, 3)),
        st.tuples(st.just("symmetric"), axis, st.integers(0, 3), st.integers(1, 3)),
        st.tuples(st.just("permute"), st.permutations(range(rank))),
        st.tuples(st.sampled_from(["transpose", "swapaxes", "movedim"]), signed, signed),
    ]
    if mirrored := [count for count in (rank - 2, rank - 1) if 1 <= count <= 3]:
        modes = st.sampled_from(["reflect", "replicate", "circular"])
        choices += [st.tuples(st.just("pad"), amounts(mirrored), modes, st.none())] * 3
    if rank >= 2:
        choices.append(st.just(("t",) if rank == 2 else ("mT",)))
    return st.one_of(choices)


def filled(shape, dtype, order):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x = x > 0 if dtype == torch.bool else (x * 40).abs().to(dtype) if not dtype.is_floating_point else x.to(dtype)
    if order == "channels_last" and len(shape) in (4, 5):
        return x.contiguous(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)
    return x.transpose(0, -1).contiguous().transpose(0, -1) if order == "transposed" and shape else x


class Chain(torch.nn.Module):
    def __init__(self, steps, middle, place, ending):
        super().__init__()
        self.steps, self.middle, self.place, self.ending = steps, middle, place, ending

    def extra_repr(self):
        return f"{self.steps}, {self.middle!r}, {self.place}, {self.ending!r}"

    def forward(self, x):
        source, others = x, []
        for index, step in enumerate(self.steps):
            x = take(x, step)
            if index == self.place and self.middle == "reader":
                others.append(x)
            elif index == self.place and self.middle in ("write", "write to the input"):
                (x if self.middle == "write" else source).fill_(1)
            elif index == self.place and self.middle == "elementwise":
                x = x == 1 if x.dtype == torch.bool else x * 3
        if self.ending == "arithmetic":
            return x.float().sigmoid(), x.sum(-1), x, *others
        return (x != 0, *others) if self.ending == "compared" else (x, *others)


@st.composite
def cases(draw):
    rank = draw(st.sampled_from([4, 5, 4, 3, 2, 1, 6]))
    dtype = draw(st.sampled_from(DTYPES))
    orders = st.sampled_from(["contiguous", "channels_last", "channels_last", "transposed"])
    largest = 9 if rank < 4 else 6 if rank < 6 else 4
    shapes = [draw(st.tuples(*[st.integers(low, largest)] * rank)) for low in (3, 3, 2, 1)]
    inputs = [filled(shape, dtype, draw(orders)) for shape in shapes]
    others = [
        filled(draw(st.tuples(*[st.integers(2, 5)] * other)), draw(st.sampled_from(DTYPES)), draw(orders))
        for other in (rank - 1, rank, rank + 1)
    ]
    steps, x = [], inputs[0]
    for step in draw(st.lists(steps_at(rank), min_size=3, max_size=8)):
        try:
            following = take(x, step)
        except (RuntimeError, IndexError):
            continue
        if following.numel():
            steps, x = [*steps, step], following
    middle = draw(st.sampled_from([None, None, None, "reader", "write", "write to the input", "elementwise"]))
    ending = draw(st.sampled_from(["returned", "returned", "arithmetic", "arithmetic", "compared"]))
    return Chain(steps, middle, draw(st.integers(0, 4)), ending), inputs, others


def bits(x):
    return torch.empty(x.numel(), dtype=x.dtype).copy_(x.flatten()).view(torch.uint8) if x.numel() else x


def shares_memory(first, second):
    return first.numel() > 0 and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def moving_strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]


@settings(max_examples=int(os.environ.get("UNJIT_CHAINS", "150")), suppress_health_check=list(HealthCheck))
@given(cases(), st.booleans(), st.booleans())
def test_a_chain_is_bit_equal_at_other_sizes(case, at_once, fixed_forms):
    chain, inputs, others = case
    traced = torch.jit.trace(chain, inputs[0].clone(), check_trace=False)
    saved = traced.save_to_buffer()
    source, program = torch.jit.load(io.BytesIO(saved)), program_of(saved)
    optimize(program, level="exact", examples=[(inputs[0],)], fixed_forms=fixed_forms)
    lint(program)
    ops = [op.kind for op in program.root.methods["forward"].walk() if op.kind != "prim::TupleConstruct"]
    only_pads = all(step[0] == "pad" for step in chain.steps)
    if chain.middle is None and chain.ending == "returned" and (fixed_forms or only_pads):
        assert len(ops) <= 1, ops

    code = emit(program).code
    namespace = {"__name__": "model", "__file__": "model.py"}
    exec(code, namespace)
    if at_once:  # the way that large tensors take
        namespace["pads_faster_at_once"] = lambda x: True
    model = namespace["Model"]()
    for index, x in enumerate(inputs if fixed_forms else inputs + others):
        theirs, ours = x.clone(), x.clone()
        try:
            chain(x.clone())
            with torch.jit.optimized_execution(False):
                wanted = source(theirs)
        except (RuntimeError, IndexError):
            continue
        event(f"compared at size {index}")
        results = model(ours)
        assert torch.equal(bits(ours), bits(theirs)), code
        for got, want in zip(results, wanted, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), code
            assert torch.equal(bits(got), bits(want)), code
            assert shares_memory(got, ours) == shares_memory(want, theirs), code
        if chain.ending == "arithmetic":
            assert moving_strides(results[2]) == moving_strides(wanted[2]), code
