import argparse

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import Tensor, nn

import unjit
from samples import masked_transformer
from unjit.converter.errors import InputError
from unjit.converter.inputs.calls import given_examples, missing_input, with_recorded
from unjit.converter.sources.interface import open_source


class Scale(nn.Module):
    def forward(self, x: Tensor, factor: int, shift: float = 0.0):
        return x * factor + shift

    @torch.jit.export
    def undo(self, y: Tensor):
        return -y


@pytest.fixture
def scale(saved):
    return open_source(saved(torch.jit.script(Scale())))


def recorded_call(path):
    source = open_source(path)
    return with_recorded(source, source.program(), [])[0].call


def test_token_ids_vary_within_the_table_and_masks_have_padding(saved):
    ids, mask = recorded_call(saved(masked_transformer.traced())).args
    assert ids.dtype == torch.int64
    assert 0 <= ids.min() < 100 < 400 < ids.max() < 500
    assert mask[:, 0].all()
    assert not mask[:, -1].any()
    assert mask[0].sum() != mask[1].sum()


def test_nested_recorded_inputs_keep_their_structure_dtypes_and_strides(saved):
    class Nested(nn.Module):
        def forward(self, pair, extras):
            return pair[0].sum() + pair[1].sum() + extras["gain"]

    image = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    pair, extras = recorded_call(saved(Nested(), [image, torch.rand(3).double()], {"gain": torch.rand(7)})).args
    assert pair[0].stride() == image.stride()
    assert pair[0].min() < 0 < pair[0].max()
    assert (type(pair), pair[1].dtype, extras["gain"].shape) == (list, torch.float64, (7,))


def test_integers_are_0_or_1_without_a_range_and_a_missing_dtype_is_the_recorded_one(saved):
    source = open_source(saved(masked_transformer.traced()))
    ids, _ = given_examples(source, ["1x9", "1x9:i64"], [])[0].call.args
    assert (ids.dtype, ids.unique().tolist()) == (torch.int64, [0, 1])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("call.pt", lambda path, x: torch.save((x, 3), path)),
        ("call.pt", lambda path, x: torch.save([x.requires_grad_(), 3], path)),
        ("call.pt", lambda path, x: torch.save({"factor": 3, "x": x}, path)),
        ("call.npz", lambda path, x: np.savez(path, x.numpy(), 3)),
        ("call.npz", lambda path, x: np.savez(path, factor=3, x=x.numpy())),
        ("call.safetensors", lambda path, x: safetensors.torch.save_file({"x": x, "factor": torch.tensor(3)}, path)),
    ],
)
def test_reads_a_whole_call(scale, tmp_path, name, write):
    write(tmp_path / name, torch.tensor([1.0, 2.0]))
    x, factor = given_examples(scale, [], [tmp_path / name])[0].call.args
    assert (x.tolist(), x.requires_grad, factor, type(factor)) == ([1, 2], False, 3, int)


def test_an_example_may_name_its_method(scale, tmp_path):
    torch.save(torch.ones(2), tmp_path / "y.pt")
    assert given_examples(scale, [], [f"undo={tmp_path / 'y.pt'}"])[0].call.method == "undo"
    with pytest.raises(InputError, match=r"no method redo\s+It has: forward, undo"):
        given_examples(scale, [], [f"redo={tmp_path / 'y.pt'}"])


def test_never_unpickles_objects(scale, tmp_path):
    torch.save((argparse.Namespace(), 3), tmp_path / "call.pt")
    with pytest.raises(InputError, match="other than tensors"):
        given_examples(scale, [], [tmp_path / "call.pt"])


def test_says_how_many_arguments_are_needed(scale):
    with pytest.raises(InputError, match="forward takes 2 to 3 arguments, and --input gives 1"):
        given_examples(scale, ["3x4"], [])


def test_without_shapes_it_gives_the_signature_and_a_command(scale):
    with pytest.raises(InputError) as refusal:
        raise missing_input(scale, ["convert", "my model.pt"], [])
    assert "forward(x: Tensor, factor: int, shift: float = 0.0) -> Tensor" in str(refusal.value)
    assert "unjit convert 'my model.pt' --input SHAPE --input NUMBER" in str(refusal.value)


def test_refuses_an_input_larger_than_memory(scale):
    with pytest.raises(InputError, match=r"too large: it takes 4.0 PB"):
        given_examples(scale, ["100000x100000x100000", "1"], [])


@pytest.mark.parametrize("how", ["file", "example", "input"])
def test_only_the_values_of_a_slice_are_stored(saved, tmp_path, how):
    data = torch.randn(5000, 4)
    torch.save((data[:2],), tmp_path / "call.pt")
    given = {"inputs": [data[:2]]} if how == "input" else {"examples": [(data[:2],)]}
    given = {"examples": [tmp_path / "call.pt"]} if how == "file" else given
    conversion = unjit.convert(saved(nn.Linear(4, 3), data[:2]), tmp_path / "out", **given)
    stored = (conversion.folder / "reference.pt").read_bytes()
    assert conversion.stores_examples
    assert data[:2].numpy().tobytes() in stored
    assert data[2].numpy().tobytes() not in stored


def test_the_summary_says_when_the_users_values_are_stored(saved, cli):
    source = saved(nn.Linear(4, 3), torch.rand(2, 4))
    np.save("x.npy", np.ones((2, 4), np.float32))
    assert "reference.pt holds the values of your examples" in cli("convert", source, "--input", "x.npy").out
    assert "reference.pt" not in cli("convert", source, "--input", "2x4").out


@pytest.mark.parametrize("flag", ["--input=x.npy", "--example=x.npy", "--example=x.npz"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("scripted", [False, True])
def test_a_float64_array_gets_the_dtype_of_the_model(saved, cli, flag, dtype, scripted):
    model, array = nn.Linear(4, 3).to(dtype), np.linspace(-1, 1, 8).reshape(2, 4)
    source = saved(torch.jit.script(model)) if scripted else saved(model, torch.rand(2, 4).to(dtype))
    np.save("x.npy", array)
    np.savez("x.npz", array)
    assert cli("convert", source, flag).status == 0
    (given,) = torch.load("model/reference.pt")["calls"][0]["args"]
    torch.testing.assert_close(given, torch.from_numpy(array).to(dtype), rtol=0, atol=0)


def test_float64_arrays_in_a_list_get_it_too(saved, cli):
    class Joined(nn.Linear):
        def forward(self, parts: list[Tensor]):
            return torch.cat(parts) @ self.weight

    np.save("x.npy", np.ones((2, 3)))
    assert cli("convert", saved(torch.jit.script(Joined(4, 3))), "--input", "x.npy;x.npy").status == 0


def test_a_lone_value_under_another_arguments_name_is_not_taken_for_the_first(saved, tmp_path):
    def masked(x: Tensor, mask: Tensor | None = None):
        return x if mask is None else x * mask

    np.savez(tmp_path / "call.npz", mask=np.ones(3))
    with pytest.raises(InputError, match="names mask, which are not the first arguments"):
        given_examples(open_source(saved(torch.jit.script(masked))), [], [tmp_path / "call.npz"])


def test_a_number_that_would_change_is_refused(scale, saved, tmp_path):
    np.savez(tmp_path / "call.npz", np.ones(3), np.array(2.7))
    with pytest.raises(InputError, match=r"factor takes int, and the example gives 2\.7"):
        given_examples(scale, [], [tmp_path / "call.npz"])
    with pytest.raises(InputError, match="uint8, which cannot hold 300"):
        given_examples(open_source(saved(nn.ReLU(), torch.tensor(1, dtype=torch.uint8))), ["300"], [])
