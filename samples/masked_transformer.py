"""A small text encoder with an attention mask, and random weights.

Usage: python samples/masked_transformer.py masked_transformer.pt
"""

import sys

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        batch, length = x.size(0), x.size(1)
        query, key, value = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        scores = (query @ key.transpose(-2, -1) * self.scale).masked_fill(padding, float("-inf"))
        return self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x), padding)
        return x + self.mlp(self.norm2(x))


class MaskedTransformer(nn.Module):
    def __init__(self, vocabulary: int = 500, width: int = 32, heads: int = 4, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(128, width)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.size(1), device=input_ids.device))
        padding = attention_mask[:, None, None, :] == 0
        for layer in self.layers:
            x = layer(x, padding)
        return self.norm(x)


def traced() -> torch.jit.ScriptModule:
    torch.manual_seed(0)
    model = MaskedTransformer().eval()
    return torch.jit.trace(model, (torch.randint(500, (2, 12)), torch.ones(2, 12, dtype=torch.int64)))


if __name__ == "__main__":
    torch.jit.save(traced(), sys.argv[1])
