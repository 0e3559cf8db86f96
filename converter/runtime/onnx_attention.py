"""Functions that `model.py` gets for onnxruntime's attention. Tensors are (batch, heads, places, features)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def padding_bias(mask: Tensor, key: Tensor, fill: float) -> Tensor:
    """The bias to add to the scores. A 1-d mask holds each row's length, optionally followed by each row's start."""
    if mask.dim() == 1:
        places, bounds = torch.arange(key.size(2), device=key.device), mask.view(-1, key.size(0), 1)
        mask = (places < bounds[0]) & (places >= (bounds[1] if len(bounds) == 2 else 0))
    hidden = (mask <= 0).to(key.dtype) * fill
    return hidden[:, None, None] if mask.dim() == 2 else hidden[:, None]


def causal_bias(query: Tensor, key: Tensor, past: int) -> Tensor:
    """Hides from each query the keys that come later. The first `past` keys come before all queries."""
    if query.size(2) > 1 and key.size(2) != past + query.size(2):
        raise ValueError("causal attention takes one new key for each query")
    return query.new_full((query.size(2), key.size(2)), -torch.inf).triu(key.size(2) - query.size(2) + 1)


def rotate(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A rotary embedding, of as many pairs of features as the tables are wide."""
    half, cos, sin = cos.size(1), F.embedding(places, cos)[:, None], F.embedding(places, sin)[:, None]
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([torch.stack(pair, -1).flatten(-2), rest] if interleaved else [*pair, rest], -1)


def new_places(last: Tensor, count: int) -> Tensor:
    """The positions of each row's new tokens, given that of its last token. A first call may be padded at its end."""
    return (last.long().view(-1, 1) + 1 - count).clamp(min=0) + torch.arange(count, device=last.device)


def extend_cache(past: Tensor | None, new: Tensor, places: Tensor, total: int) -> Tensor:
    """The new cache: each row holds its past entries, then the new ones at `places`, then zeros."""
    past = new[:, :, :0] if past is None else past
    cache = F.pad(past, (0, 0, 0, max(total - past.size(2), 0)))
    is_past = torch.arange(cache.size(2), device=new.device) < places[:, :1]
    return torch.where(is_past[:, None, :, None], cache, 0).scatter(2, places[:, None, :, None].expand_as(new), new)


def cache_mask(places: Tensor, last: Tensor, length: int, window: int) -> Tensor:
    """True where a query may see an entry: up to its own place, and within the window if that is positive."""
    entries, own = torch.arange(length, device=places.device), places[:, None, :, None]
    sees = entries <= own.minimum(last.view(-1, 1, 1, 1))
    return sees & (entries > own - window) if window > 0 else sees
