"""A chain of four pads, converted once, against its four F.pad calls.

Usage: python benchmarks/pad_chain.py [--threads N]
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import import_file, time_in_turns
from torch import Tensor, nn

import unjit

ROUNDS_BY_SHAPE = {
    (1, 3, 12, 16): 5000,
    (1, 32, 91, 91): 500,
    (1, 32, 113, 113): 500,
    (1, 256, 32, 32): 500,
    (1, 64, 128, 128): 200,
    (1, 8, 1024, 1024): 25,
    (32, 64, 64, 64): 25,
}


class FourPads(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (3, 4, 3, 4), mode="reflect")
        x = F.pad(x, (2, 1, 2, 0), mode="replicate")
        x = F.pad(x, (1, 0, 2, 0), value=1.3)
        return F.pad(x, (3, 3, 3, 3))


def peak_over_output(model: nn.Module, x: Tensor) -> float:
    """The most memory that torch holds during a call, beside the input, as a multiple of the result's."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = model(x)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) / result.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1, help="0 leaves it to torch")
    torch.set_num_threads(parser.parse_args().threads or torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "pads.pt")
        torch.jit.trace(FourPads(), torch.rand(1, 3, 12, 16)).save(source)
        converted = import_file(unjit.convert(source, Path(folder, "pads")).folder / "model.py").load()
    rivals = {"F.pad": FourPads(), "unjit": converted}
    print("| input | MB | four `F.pad`, µs | unjit, µs | speed-up | peak / output, `F.pad` | peak / output, unjit |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for shape, rounds in ROUNDS_BY_SHAPE.items():
        x = torch.rand(shape)
        assert torch.equal(converted(x), rivals["F.pad"](x))
        theirs, ours = time_in_turns(rivals, (x,), rounds).values()
        peaks = " | ".join(f"{peak_over_output(rival, x):.2f}" for rival in rivals.values())
        times = f"{theirs * 1e6:,.0f} | {ours * 1e6:,.0f} | {theirs / ours:.2f}"
        print(f"| {'x'.join(map(str, shape))} | {x.nbytes / 2**20:.1f} | {times} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
