from torch import nn
from torch.utils import _pytree as pytree


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Case(Apply):
    def forward(self, *inputs):
        return tuple(pytree.tree_leaves(self.function(*inputs)))


class Together(nn.Module):
    """Many cases as one model, which saves processes. Each is a module named `case_NAME`, with inputs of its own."""

    def __init__(self, functions, inputs):
        super().__init__()
        self.counts = {name: len(own) for name, own in inputs.items()}
        for name, function in functions.items():
            self.add_module(f"case_{name}", Case(function))

    def case(self, name):
        return getattr(self, f"case_{name}")

    @staticmethod
    def flat(values):
        return {f"{name}_{at}": x for name, own in values.items() for at, x in enumerate(own)}

    def forward(self, inputs):
        own = {name: [inputs[f"{name}_{at}"] for at in range(count)] for name, count in self.counts.items()}
        return self.flat({name: self.case(name)(*given) for name, given in own.items()})
