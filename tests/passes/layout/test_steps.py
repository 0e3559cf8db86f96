import itertools

import torch

from unjit.passes.layout.form import Layout
from unjit.passes.layout.stages import amounts_of, in_stages
from unjit.passes.layout.steps import Crop, Pad, append, merge_crops

BOUNDS = range(-3, 4)
CROPS = [Crop(-1, *bounds) for bounds in itertools.product(BOUNDS, [None, *BOUNDS], (1, 2))]
MODES = ("constant", "reflect", "replicate", "circular", "symmetric")
PADS = [Pad(-1, before, after, mode) for before, after in ((1, 0), (0, 2), (2, 1), (3, 3)) for mode in MODES]


def merged(*steps):
    result = []
    for step in steps:
        append(result, step)
    return result


def cropped(items, crop):
    return items[crop.start : crop.stop : crop.step]


def test_two_crops_merge_only_into_one_that_holds_at_every_size():
    merges = [(first, second, both) for first in CROPS for second in CROPS if (both := merge_crops(first, second))]
    assert len(merges) > 3000
    for (first, second, both), size in itertools.product(merges, range(12)):
        assert list(cropped(range(size), both)) == list(cropped(cropped(range(size), first), second)), (first, second)


def test_bounds_from_different_ends_stay_apart():
    assert merge_crops(Crop(0, 1), Crop(0, -3)) is None


def test_bounds_that_would_overflow_stay_apart():
    assert merge_crops(Crop(0, step=4), Crop(0, 0, 2**62)) is None


def accepts(size, steps):
    for step in steps:
        if isinstance(step, Crop):
            size = len(cropped(range(size), step))
            continue
        most = {"reflect": size - 1, "circular": size, "replicate": 99 * size}.get(step.mode, 99)
        if max(step.before, step.after) > most:
            return False
        size += sum(min(n, size) if step.mode == "symmetric" else n for n in (step.before, step.after))
    return True


def test_what_follows_a_pad_merges_only_where_it_holds_at_every_size():
    pairs = [(pad, step) for pad in PADS for step in (*PADS, *CROPS[::3]) if merged(pad, step) != [pad, step]]
    assert len(pairs) > 300
    for steps, size in itertools.product(pairs, (1, 2, 4, 7)):
        if accepts(size, steps):
            x = torch.arange(1.0, size + 1)
            assert accepts(size, merged(*steps))
            assert torch.equal(Layout(steps=tuple(merged(*steps))).apply(x), Layout(steps=steps).apply(x)), steps


def test_a_reflection_inside_a_constant_frame_widens_the_frame():
    assert merged(Pad(-1, 3, 3, fill=2.0), Pad(-1, 2, 1, "reflect")) == [Pad(-1, 5, 4, fill=2.0)]
    assert len(merged(Pad(-1, 3, 3), Pad(-1, 3, 1, "reflect"))) == 2


def test_equal_fills_do_not_merge_across_another_fill():
    assert len(merged(Pad(-1, 1, 1), Pad(-2, 1, 1, fill=5.0), Pad(-1, 1, 1))) == 3
    assert len(merged(Pad(-1, 1, 1), Pad(-2, 1, 1, "reflect"), Pad(-1, 1, 1))) == 2


def test_zeros_of_different_sign_are_different_fills():
    assert len(merged(Pad(-1, 1, 1, fill=0.0), Pad(-1, 1, 1, fill=-0.0))) == 2


def test_stages_put_crops_first_and_like_pads_together():
    crops, stages = in_stages([Pad(-1, 1, 2), Pad(-2, 1, 0, "reflect"), Crop(-4, 1), Pad(-3, 3, 4)])
    assert crops == [Crop(-4, 1)]
    assert [amounts_of(stage) for stage in stages] == [(1, 2, 0, 0, 3, 4), (0, 0, 1, 0)]
