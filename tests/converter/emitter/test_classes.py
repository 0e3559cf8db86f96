"""Instances become classes, containers and loops."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

IMAGES = torch.randn(1, 4, 8, 8), torch.randn(2, 4, 9, 6)
ROWS = torch.randn(2, 4), torch.randn(5, 4)


class Net(nn.Module):
    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.body(self, *args)


class Block(nn.Module):
    def __init__(self, inputs, outputs, kernel, gain):
        super().__init__()
        self.conv = nn.Conv2d(inputs, 2 * outputs, kernel, padding=kernel // 2)
        self.shrink = nn.Conv2d(2 * outputs, outputs, 1, bias=False)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None
        self.gain = gain

    def forward(self, x):
        return self.shrink(self.conv(x)) * self.gain + (self.skip(x) if self.skip else x)


def test_blocks_that_differ_in_numbers_and_an_optional_child_are_one_class(write):
    written = write(nn.Sequential(Block(4, 6, 3, 0.5), Block(6, 6, 5, 2.0), Block(6, 3, 1, 0.5)), *IMAGES)
    assert written.code.count("class Block") == 1
    assert "nn.Conv2d(in_channels, 2 * out_channels, kernel_size, padding=kernel_size // 2)" in written
    assert "* self.scale" in written
    assert "x if self.skip is None else self.skip(x)" in written
    assert not written.lint()


def test_blocks_that_differ_in_an_op_stay_apart(write):
    first, second = (
        Net(lambda m, x: m.fc(x).sin(), fc=nn.Linear(4, 4)),
        Net(lambda m, x: m.fc(x).cos(), fc=nn.Linear(4, 4)),
    )
    written = write(nn.Sequential(first, second), *ROWS)
    assert "super().__init__(Net(), Net2())" in written


def test_numbers_that_compare_equal_are_not_confused(write):
    layers = [Net(lambda _, x, fill=fill: 1 / F.pad(x, (1, 0), value=fill)) for fill in (0.0, -0.0)]
    write(nn.Sequential(*layers), *ROWS)


def test_a_class_that_holds_itself(write):
    def nest(depth):
        return Net(lambda m, x: m.inner(x) + 1, inner=nest(depth - 1) if depth else nn.Linear(4, 4))

    write(nest(3), *ROWS)


def test_repeated_blocks_are_built_one_by_one(write):
    written = write(
        Net(lambda m, x: m.stack(x), stack=nn.Sequential(*(Block(4, 4, 3, 1.5) for _ in range(4)))), *IMAGES
    )
    assert "nn.Sequential(*[Block() for _ in range(4)])" in written
    assert len(list(written.model.parameters())) == 12


def through(layers, x, *more):
    for layer in layers:
        x = layer(x, *more)
    return x


def test_rolls_up_a_loop_over_a_module_list(write):
    layers = nn.ModuleList(Net(lambda m, x, mask: m.fc(x) * mask, fc=nn.Linear(4, 4)) for _ in range(3))
    written = write(Net(lambda m, x: through(m.blocks, x, x > 0), blocks=layers), *ROWS)
    assert "for block in self.blocks:" in written


def test_keeps_the_turns_when_a_result_between_them_is_read_later(write):
    def body(m, x):
        second = m.blocks[1](m.blocks[0](x))
        return m.blocks[2](second) + second

    assert "for block" not in write(Net(body, blocks=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))), *ROWS)


def test_a_sequential_that_ran_out_of_order_is_no_chain(write):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    assert "self.stack[0](self.stack[2](" in write(Net(lambda m, x: m.stack[0](m.stack[2](x)), stack=layers), *ROWS)


def test_a_module_called_twice_has_one_method(write):
    inner = Net(lambda m, x: m.fc(x).tanh(), fc=nn.Linear(4, 4))
    written = write(Net(lambda m, x: m.inner(m.inner(x) * 2), inner=inner), *ROWS)
    assert written.code.count("def forward") == 2


def test_a_module_that_did_two_things_keeps_both(write):
    inner = Net(lambda m, x, flip: m.fc(x.flip(0) if flip else x), fc=nn.Linear(4, 4))
    assert "self.inner.forward_2(" in write(Net(lambda m, x: m.inner(m.inner(x, False), True), inner=inner), *ROWS)


def test_a_module_that_several_parents_share(write):
    act, fc = nn.SiLU(), nn.Linear(4, 4)
    blocks = [Net(lambda m, x: m.act(m.fc(x)), fc=fc, act=act) for _ in range(3)]
    written = write(nn.Sequential(*blocks, nn.Linear(4, 4), act, nn.Linear(4, 4), act), *ROWS)
    assert "self.act = nn.SiLU()" in written
    assert "class Model(nn.Sequential)" in written
    assert written.model[0].fc.weight is written.model[2].fc.weight


def test_a_module_that_uses_its_parents_layer(write):
    outer = nn.Linear(4, 4)
    inner = Net(lambda m, x: m.fc(outer(x)) * outer.bias, fc=nn.Linear(4, 4))
    write(Net(lambda m, x: m.inner(x), outer=outer, inner=inner), *ROWS)


def test_layers_that_never_run_keep_their_weights(write):
    spare = {"fc": nn.Linear(2, 3), "conv": nn.Conv1d(2, 4, 3), "rnn": nn.GRU(2, 2), "norm": nn.BatchNorm2d(3)}
    written = write(Net(lambda _, x: x + 1, **spare), *ROWS)
    assert "self.fc = nn.Linear(2, 3)" in written
    assert torch.equal(written.model.rnn.weight_hh_l0, spare["rnn"].weight_hh_l0)


def test_named_containers(write):
    members = {
        "stem": nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), act=nn.ReLU())),
        "heads": nn.ModuleDict({"a b": nn.Linear(4, 1), "c": nn.Linear(4, 2)}),
        "gains": nn.ParameterList([torch.randn(1), torch.randn(2)]),
        "shifts": nn.ParameterDict({"c": torch.randn(2)}),
    }

    def body(m, x):
        return m.heads["a b"](m.stem(x)) * m.gains[0], m.heads["c"](x) * m.gains[1] + m.shifts["c"]

    written = write(Net(body, **members), *ROWS)
    assert "nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), act=nn.ReLU()))" in written
    assert 'self.heads["a b"](' in written
    assert "self.gains[1]" in written


def test_names_that_python_cannot_spell(write):
    names = ["lambda", "1x1-proj", "__hidden", "it's"]
    module = Net(lambda m, x: sum(getattr(m, name)(x) for name in names), **{name: nn.Linear(4, 4) for name in names})
    module.register_parameter("a gain", nn.Parameter(torch.randn(4)))
    written = write(module, *ROWS)
    assert list(dict(written.model.named_children())) == names


def test_names_from_the_file_hide_none_that_the_code_needs(write):
    class Tensor(nn.Module):
        def forward(self, F, torch_, math):
            nn = torch.nn.functional.gelu(F)
            int = torch.cat([nn, torch_]) * float("inf")
            return int + math + nn.sum()

    write(Net(lambda m, x: m.inner(x, x + 1, x.sum()), inner=Tensor()), *ROWS)
    write(Tensor(), (ROWS[0], ROWS[1], torch.ones(4)))


def test_the_loop_leaves_out_a_first_block_that_does_more(write):
    def body(m, x):
        x, bias = m.blocks[0](x)
        return through(m.blocks[1:], x, bias)

    first = Net(lambda m, x: (m.fc(x), x.sum()), fc=nn.Linear(4, 4))
    others = [Net(lambda m, x, bias: m.fc(x) + bias, fc=nn.Linear(4, 4)) for _ in range(3)]
    assert "for block in self.blocks[1:]:" in write(Net(body, blocks=nn.ModuleList([first, *others])), *ROWS)


def test_layers_that_concatenate_lists_of_different_lengths_are_one_class(write):
    class Dense(nn.Linear):
        def forward(self, features):
            return super().forward(torch.cat(features, 1))

    def body(m, x):
        features = [x]
        for layer in m.layers:
            features.append(layer(features))
        return features[-1]

    written = write(Net(body, layers=nn.ModuleList(Dense(4 * n, 4) for n in (1, 2, 3))), *ROWS)
    assert written.code.count("class Dense") == 1


def test_a_cast_that_does_nothing_adds_no_result(write):
    norm = Net(lambda _, x: x.to(torch.float32) * 2)
    assert "tuple[" not in write(Net(lambda m, x: m.norm(y := m.fc(x)) + y, norm=norm, fc=nn.Linear(4, 4)), *ROWS)


class Taps(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("low", "mid", "top")})
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.wanted = ["low", "top"]

    def forward(self, x):
        taps = {}
        for name, stage in self.stages.items():
            x = stage(x)
            if name in self.wanted:
                taps[name] = x
        for i, head in enumerate(self.heads):
            x = head(x) * i + 1
        return x, taps


def test_a_loop_may_use_the_names_and_positions_of_its_modules(write):
    written = write(torch.jit.script(Taps()), *ROWS, level="none")
    assert "for name, stage in self.stages.named_children():" in written
    assert "for i, head in enumerate(self.heads):" in written


def test_other_numbers_that_change_keep_the_turns_apart(write):
    def body(m, x):
        for shift, block in zip((0, 1, 3), m.blocks, strict=True):
            x = block(x).roll(shift, 1)
        return x

    assert "for block" not in write(Net(body, blocks=nn.ModuleList([nn.Tanh(), nn.ReLU(), nn.SiLU()])), *ROWS)


def test_a_module_dict_whose_keys_are_numerals(write):
    heads = nn.ModuleDict({str(level): nn.Linear(4, level + 1) for level in range(2)})
    assert 'self.heads["1"](' in write(Net(lambda m, x: (m.heads["1"](x), m.heads["0"](x)), heads=heads), *ROWS)


def test_instances_that_ran_at_different_ranks(write):
    first, second = (Net(lambda _, x: x[:, :, :, 1:] * x.size(0) * x.size(1)) for _ in range(2))
    write(
        Net(lambda m, x: m.second(m.first(x).unsqueeze(-1).repeat(1, 1, 1, 1, 2)), first=first, second=second), *IMAGES
    )


def test_a_loop_over_the_rest_of_a_container_of_the_authors(write):
    class Tower(nn.ModuleList):
        def forward(self, x):
            return through(list(self)[1:], self[0](x).sin())

    assert "for layer in list(self)[1:]:" in write(Tower([nn.Linear(4, 4) for _ in range(4)]), *ROWS)
