"""The kinds of model that people ship, at their real sizes and with random weights."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import transformers
from fast_models import Case
from torch import Tensor, nn


@torch.no_grad()
def settled(model: nn.Module, *args: Any) -> nn.Module:
    """Its batch norms have seen a batch, so that activations are of a usual size."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.train()
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.normal_(0.3, 0.2)
    model(*args)
    return model.eval()


def unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class Stage(nn.Module):
    """Half of the channels go through residual blocks, and all that was made on the way is joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.split, self.join = unit(inputs, outputs, 1), unit(outputs + depth * half, outputs, 1)
        self.blocks = nn.ModuleList(nn.Sequential(unit(half, half), unit(half, half)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.split(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.join(torch.cat(parts, 1))


class Yolo(nn.Module):
    """Three scales, 80 classes, distances as distributions over 16 bins, and the 100 best without NMS."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(unit(3, 16, 3, 2), unit(16, 32, 3, 2), Stage(32, 32))
        self.down = nn.ModuleList(nn.Sequential(unit(n // 2, n, 3, 2), Stage(n, n, 2)) for n in (64, 128, 256))
        self.up = nn.ModuleList(Stage(3 * n, n) for n in (64, 128))
        self.heads = nn.ModuleList(nn.Sequential(unit(n, 80), nn.Conv2d(80, 64 + 80, 1)) for n in (64, 128, 256))

    def forward(self, image: Tensor) -> Tensor:
        levels = [self.stem(image)]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        for at in (2, 1):
            levels[at] = self.up[at - 1](torch.cat([F.interpolate(levels[at + 1], scale_factor=2.0), levels[at]], 1))
        rows = torch.cat(
            [self.decoded(head(x), 8 << at) for at, (head, x) in enumerate(zip(self.heads, levels[1:], strict=True))], 2
        ).mT
        best = rows[..., 4:].amax(2).topk(100).indices
        rows = rows.gather(1, best[..., None].expand(-1, -1, 84))
        scores, places = rows[..., 4:].flatten(1).topk(100)
        boxes = rows[..., :4].gather(1, (places // 80)[..., None].expand(-1, -1, 4))
        return torch.cat([boxes, scores[..., None], (places % 80)[..., None].float()], 2)

    @staticmethod
    def decoded(y: Tensor, stride: int) -> Tensor:
        rows, columns = torch.meshgrid(torch.arange(y.size(2)) + 0.5, torch.arange(y.size(3)) + 0.5, indexing="ij")
        centres, y = torch.stack([columns, rows]).flatten(1), y.flatten(2)
        distances = (y[:, :64].unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
        corners = [(centres - distances[:, :2]) * stride, (centres + distances[:, 2:]) * stride]
        return torch.cat([*corners, (y[:, 64:] * 3 - 5).sigmoid()], 1)


def yolo() -> Case:
    return settled(Yolo(), torch.rand(2, 3, 320, 320)), (torch.rand(1, 3, 320, 320),)


def ssdlite() -> Case:
    """Its scores are spread out, as trained ones are."""
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None).eval()
    settled(model, list(torch.rand(4, 3, 320, 320)))
    for branch in model.head.classification_head.module_list:
        branch[1].weight.data *= 4
    return torch.jit.script(model), ([torch.rand(3, 320, 320)],)  # type: ignore[return-value]


class WhisperEncoder(nn.Module):
    """From 30 seconds of sound, through the log-mel front end."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.WhisperModel(transformers.WhisperConfig(decoder_layers=1, vocab_size=51865)).encoder
        self.register_buffer("filters", torch.from_numpy(transformers.WhisperFeatureExtractor().mel_filters).float().T)
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, sound: Tensor) -> Tensor:
        power = torch.stft(sound, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return self.encoder((torch.maximum(levels, levels.max() - 8) + 4) / 4).last_hidden_state


def whisper() -> Case:
    return WhisperEncoder(), (torch.randn(1, 480_000) / 10,)


class Gpt2Step(nn.Module):
    """One token, and for each layer the keys and the values of those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config())

    def forward(self, token: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for at in range(len(past) // 2):
            cache.update(past[2 * at], past[2 * at + 1], at)
        logits = self.model(token, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def gpt2_call(length: int) -> tuple[Tensor, ...]:
    return torch.randint(50257, (1, 1)), *(torch.randn(1, 12, length, 64) for _ in range(24))


def gpt2() -> Case:
    return Gpt2Step(), gpt2_call(32)


def quantized_mobilenet() -> Case:
    model = settled(torchvision.models.quantization.mobilenet_v2(), torch.rand(4, 3, 224, 224))
    model.fuse_model()  # type: ignore[operator]
    model.qconfig = torch.ao.quantization.get_default_qconfig("x86")
    torch.ao.quantization.prepare(model, inplace=True)(torch.rand(4, 3, 224, 224))
    return torch.ao.quantization.convert(model), (torch.rand(1, 3, 224, 224),)
