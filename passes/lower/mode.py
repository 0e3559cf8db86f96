"""A dispatch mode that starts at once."""

from torch.utils._python_dispatch import TorchDispatchMode


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip torch's compiler, it would import it, which takes seconds
