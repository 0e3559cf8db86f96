"""From the IR to a graph that writers read.

`walk.py` runs the program on the first example. That inlines its modules, follows its branches and loops, and works
out all that depends only on weights. What happens to the inputs is written down on a `Tape`, without the writes to
memory (`memory.py`), and with each free size as a value (`numbers.py`). Each tensor op is either taken apart into the
small op set (`recorder.py`), or kept whole (`whole.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from unjit.passes.analysis.effects import Effects
from unjit.passes.ir import Program
from unjit.passes.lower.control import Control
from unjit.passes.lower.python import PythonRecorder
from unjit.passes.lower.recorder import Recorder
from unjit.passes.lower.tape import Tape
from unjit.passes.lower.walk import Walk
from unjit.passes.lower.whole import Keeper, Whole, observed
from unjit.passes.small.channels import aligned
from unjit.passes.small.folding import folded_into_layers
from unjit.passes.small.graph import Graph
from unjit.passes.small.pairs import without_complex
from unjit.passes.small.quantized import tidied
from unjit.passes.small.simplify import settled

# Calls the model with these input tensors, and returns its results.
Run: TypeAlias = Callable[[Any, Sequence[Tensor]], Any]
# The name of each free axis, keyed by (input index, axis).
AxisNames: TypeAlias = Mapping[tuple[int, int], str]


def lower(
    program: Program, run: Run, examples: Sequence[Sequence[Tensor]], free: AxisNames, *, with_blocks: bool
) -> Graph:
    """Lower the program to the small op set. Raises a `Refusal` for what cannot be lowered.

    `run` returns a list of tensors and numbers. If `with_blocks` is set, branches and loops that depend on tensor
    values become nodes (`control.py`).
    """
    tape = Tape(len(examples))
    # In inference mode, ops such as `linear` and `lstm` arrive whole.
    with torch.inference_mode(), torch.random.fork_rng(devices=[]):
        inputs = tape.inputs(examples, free)
        results = run(Walk(Effects(program), tape, Recorder(tape), Control(tape) if with_blocks else None), inputs)
        return _finished(tape, results)


def lower_python(
    model: nn.Module, run: Callable[[Sequence[Tensor]], Any], examples: Sequence[Sequence[Tensor]], free: AxisNames
) -> Graph:
    """Like `lower`, for a Python module without an IR, which `run` calls. Control flow on values is refused."""
    tape = Tape(len(examples))
    with torch.inference_mode(), torch.random.fork_rng(devices=[]):
        return _finished(tape, PythonRecorder(tape, model).results_of(run, tape.inputs(examples, free)))


def _finished(tape: Tape, results: Sequence[Any]) -> Graph:
    graph = settled(without_complex(tape.graph(list(map(tape.node_of, results)))))
    return tidied(aligned(folded_into_layers(graph)))


def lower_whole(
    program: Program, run: Run, examples: Sequence[Sequence[Tensor]], free: AxisNames, keeper: Keeper
) -> Graph:
    """Lower the program with each op kept whole. The graph has one output, whose `args` are what `run` returned."""
    tape, effects = Tape(len(examples)), Effects(program)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        whole = Whole(tape, effects, [observed(effects, run, inputs) for inputs in examples[1:]], keeper)
        inputs = tape.inputs(examples, free)
        return tape.graph([whole.gathered(run(Walk(effects, tape, whole), inputs))])
