"""Thirteen pads in four chains, on inputs of ranks 2 to 5. Each chain converts to one operation.

Usage: python samples/pad_chains.py pad_chains.pt
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PadChains(nn.Module):
    def forward(self, x: Tensor, y: Tensor, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = F.pad(x, (3, 4), value=1.3)
        x = F.pad(x, (2, 2))

        y = F.pad(y, (5, 6), mode="reflect")
        y = F.pad(y, (2, 1), mode="replicate")
        y = F.pad(y, (3, 4), value=1.3)
        y = F.pad(y, (1, 1))

        z = F.pad(z, (3, 4, 3, 4), mode="reflect")
        z = F.pad(z, (2, 1, 2, 0), mode="replicate")
        z = F.pad(z, (1, 0, 2, 0), value=1.3)
        z = F.pad(z, (3, 3, 3, 3))

        w = F.pad(w, (5, 0, 1, 2, 0, 2), mode="replicate")
        w = F.pad(w, (0, 2, 2, 1, 3, 4), value=1.3)
        w = F.pad(w, (2, 2, 2, 2, 2, 2))
        return x, y, z, w


def traced() -> torch.jit.ScriptModule:
    torch.manual_seed(0)
    inputs = torch.rand(1, 16), torch.rand(12, 2, 16), torch.rand(1, 3, 12, 16), torch.rand(1, 5, 7, 9, 11)
    return torch.jit.trace(PadChains().eval(), inputs)


if __name__ == "__main__":
    torch.jit.save(traced(), sys.argv[1])
