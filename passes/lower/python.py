"""Lowers a Python module, such as an edited model.py, by running it and recording its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from unjit.passes.ir import Op
from unjit.passes.ir.limit import READS_VALUES, Limit
from unjit.passes.lower.recorder import Recorder
from unjit.passes.lower.tape import Tape
from unjit.passes.small.graph import Obstacle, Refusal


class PythonRecorder(Recorder):
    def __init__(self, tape: Tape, model: nn.Module) -> None:
        super().__init__(tape)
        self._model, self._modules = model, [""]

    def results_of(self, function: Callable[[Sequence[Tensor]], Any], inputs: Sequence[Tensor]) -> Any:
        """`function` calls the model. Raises a `Refusal`."""
        for name, weight in (*self._model.named_parameters(), *self._model.named_buffers()):
            self._memory.store(weight, name)
        try:
            with self._following_modules():
                return self.tensor_op(Op("prim::Apply", {}), {"inputs": list(inputs)}, lambda a: function(a["inputs"]))
        except Limit as limit:
            origin = self._tape.origin._replace(module=self._modules[-1])
            raise Refusal(Obstacle.of(origin, limit, READS_VALUES)) from None

    @contextmanager
    def _following_modules(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in self._model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: self._modules.append(path)))
                hooks.enter_context(module.register_forward_hook(lambda *_: (self._modules.pop(), None)[1]))
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._ops:
            is_a_test = op._schema.name == "aten::is_nonzero"
            self._tape.begin("a branch" if is_a_test else op._schema.name, self._modules[-1], on_tensors=not is_a_test)
        return super().__torch_dispatch__(op, types, args, kwargs)
