"""A dispatch mode that avoids the slow import of torch's compiler."""

from torch.utils._python_dispatch import TorchDispatchMode


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would make torch import its compiler, which takes seconds
