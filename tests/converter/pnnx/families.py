"""Models that together use most of torch.nn, its functions and the tensor methods, on inputs of ranks 1 to 5."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

RANKS = "[16],[2,16],[2,6,16],[1,6,12,16],[1,6,6,8,16]"
IMAGES = "[2,6,16],[1,6,12,16],[1,6,6,8,16]"
SUFFIXES = {"": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16, "u8": torch.uint8}
SUFFIXES |= {"i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool}
SUFFIXES |= {"c32": torch.complex32, "c64": torch.complex64, "c128": torch.complex128}


def drawn(shapes):
    """The inputs that a script written for pnnx makes for this `inputshape`."""
    torch.manual_seed(0)
    inputs = []
    for sizes, suffix in (part.split("]") for part in shapes[1:].split(",[")):
        shape, dtype = [int(size) for size in sizes.split(",") if size], SUFFIXES[suffix]
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        bound = 2 if dtype is torch.bool else 10
        inputs.append(torch.randint(bound, shape, dtype=dtype) if is_whole else torch.rand(shape, dtype=dtype))
    return tuple(inputs)


class Net(nn.Module):
    """`function` is given the layers, then the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        for name, tensor in self.state_dict().items():
            if "running" in name or (tensor.dim() == 1 and tensor.is_floating_point()):
                tensor.uniform_(0.5, 1.5)
        self.eval()

    def forward(self, *inputs):
        return tuple(self.function(self.layers, *inputs))


@dataclass
class Family:
    shapes: str
    build: object


FAMILIES = {}


def family(shapes, layers=list):
    def add(function):
        FAMILIES[function.__name__] = Family(shapes, lambda: Net(function, *layers()))
        return function

    return add


def each_rank(name, *args, **settings):
    return [getattr(nn, name.format(rank))(*args, **settings) for rank in (1, 2, 3)]


def in_turn(layers, *inputs):
    """Each layer takes the input of its rank."""
    for index, layer in enumerate(layers):
        result = layer(inputs[index % len(inputs)])
        yield from result if isinstance(result, tuple) else [result]


@family(
    RANKS,
    lambda: [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(-0.2), nn.ELU(1.3), nn.CELU(0.7), nn.SELU(), nn.GELU(), nn.GELU("tanh")),
        *(nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-0.2, 0.3), nn.Hardshrink(0.2)),
        *(nn.Softshrink(0.1), nn.Softplus(2, 1.2), nn.Softsign(), nn.Tanhshrink(), nn.Tanh(), nn.Sigmoid()),
        *(nn.LogSigmoid(), nn.Threshold(0.1, 20), nn.RReLU(0.1, 0.4), nn.PReLU(), nn.GLU(), nn.Softmax(-1)),
        *(nn.Softmin(0), nn.LogSoftmax(-1), nn.Identity(), nn.Dropout(), nn.AlphaDropout(), nn.ReLU(inplace=True)),
    ],
)
def activation_layers(layers, *inputs):
    return [layer(inputs[(index + step) % 5] * 2 - 1) for index, layer in enumerate(layers) for step in (0, 2)]


@family(RANKS)
def activation_functions(_, *inputs):
    names = "relu relu6 leaky_relu elu celu selu gelu silu mish hardswish hardsigmoid hardtanh hardshrink softshrink"
    names += " softplus softsign tanhshrink logsigmoid rrelu glu alpha_dropout feature_alpha_dropout"
    for index, name in enumerate(names.split()):
        yield getattr(F, name)(inputs[index % 5] * 2 - 1)
    x = inputs[3] * 2 - 1
    yield from (F.softmax(x, 1), F.log_softmax(x, -1), F.softmin(x, 2), F.threshold(x, 0.1, 0), F.normalize(x, 3, 2))
    yield from (F.prelu(x, inputs[0][:6]), F.dropout(x, training=False), F.leaky_relu(x, 0.3, True), x)


@family(
    IMAGES,
    lambda: [
        *each_rank("Conv{}d", 6, 4, 3),
        *each_rank("Conv{}d", 6, 4, 2, padding="same", dilation=2, groups=2, bias=False),
        *each_rank("Conv{}d", 6, 4, 3, stride=2, padding=2, padding_mode="reflect"),
        *each_rank("Conv{}d", 6, 6, 2, padding="same", padding_mode="circular"),
        *each_rank("ConvTranspose{}d", 6, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        *map(nn.utils.parametrizations.weight_norm, each_rank("Conv{}d", 6, 4, 1)),
        *map(nn.Sequential, each_rank("Conv{}d", 6, 4, 1), each_rank("BatchNorm{}d", 4)),
        *(nn.Linear(16, 3), nn.Linear(16, 2, bias=False), nn.Linear(16, 1)),
    ],
)
def convolution_layers(layers, *inputs):
    return in_turn(layers, *inputs)


@family(IMAGES + ",[6,2,3],[6,2,3,3],[6,2,1,2,3],[6]")
def convolution_functions(_, x, y, z, u, v, w, bias):
    yield from (F.conv1d(x, u, bias, 2, 1, groups=3), F.conv2d(y, v, None, padding="same", groups=3))
    yield from (F.conv3d(z, w, bias, dilation=(1, 2, 1), groups=3), F.linear(y, x[0], bias))
    yield from (F.conv_transpose1d(x, u), F.conv_transpose2d(y, v, bias[:2], 2, 1, 1), F.conv_transpose3d(z, w))
    yield from (F.batch_norm(y, bias, bias + 1, bias, bias, eps=1e-3), F.instance_norm(z, weight=bias, bias=bias))
    yield from (F.layer_norm(y, (12, 16)), F.group_norm(x, 3, bias, bias), F.rms_norm(x, (16,), x[0, 0]))
    yield F.local_response_norm(y, 3)


@family(
    IMAGES,
    lambda: [
        *each_rank("BatchNorm{}d", 6, eps=1e-3),
        *each_rank("BatchNorm{}d", 6, affine=False),
        *each_rank("InstanceNorm{}d", 6),
        *each_rank("InstanceNorm{}d", 6, affine=True, track_running_stats=True),
        *(nn.GroupNorm(2, 6), nn.GroupNorm(3, 6, affine=False), nn.LocalResponseNorm(3)),
        *(nn.LayerNorm(16), nn.LayerNorm((12, 16), elementwise_affine=False), nn.LayerNorm(16, bias=False)),
        *(nn.RMSNorm(16), nn.Softmax2d(), nn.PReLU(6)),
    ],
)
def norm_layers(layers, *inputs):
    return in_turn(layers, *inputs)


@family(
    IMAGES,
    lambda: [
        *each_rank("MaxPool{}d", 3, 2, 1, ceil_mode=True),
        *each_rank("MaxPool{}d", 2, dilation=2, return_indices=True),
        *each_rank("AvgPool{}d", 3, 2, 1, ceil_mode=True, count_include_pad=False),
        *each_rank("AdaptiveAvgPool{}d", 5),
        *each_rank("AdaptiveMaxPool{}d", 3, return_indices=True),
        *(nn.AdaptiveMaxPool1d(1), nn.AdaptiveAvgPool2d((None, 3)), nn.AdaptiveMaxPool3d((2, None, 1))),
        *each_rank("LPPool{}d", 2, 2),
    ],
)
def pool_layers(layers, *inputs):
    return in_turn(layers, *inputs)


@family(IMAGES)
def pool_functions(_, *inputs):
    for rank, x in enumerate(inputs, 1):
        pool = lambda name, *args, **settings: getattr(F, f"{name}_pool{rank}d")(*args, **settings)  # noqa: B023, E731
        yield from (pool("max", x, 2), *pool("max", x, 3, 1, 1, return_indices=True), pool("max", x[0], 3, 2))
        yield from (pool("avg", x, 2), pool("avg", x, 3, 2, 1, True, False), pool("lp", x, 1.5, 2))
        yield from (pool("adaptive_avg", x, 1), pool("adaptive_max", x, 4))


@family(
    IMAGES,
    lambda: [
        *each_rank("ConstantPad{}d", 2, -1.5),
        *each_rank("ZeroPad{}d", 1),
        *each_rank("ReflectionPad{}d", 2),
        *each_rank("ReplicationPad{}d", 3),
        *(nn.Upsample(scale_factor=1.5), nn.Upsample((5, 7)), nn.Upsample(scale_factor=(1, 2, 3))),
        *(nn.Upsample(9, mode="linear"), nn.UpsamplingBilinear2d(scale_factor=2), nn.Upsample(4, mode="trilinear")),
        *(nn.Flatten(), nn.Unfold(3, 1, 1, 2), nn.Unflatten(1, (2, 3))),
        *(nn.Fold((4, 6), (1, 3)), nn.Sequential(nn.PixelUnshuffle(2), nn.PixelShuffle(2)), nn.ChannelShuffle(2)),
        *(nn.Dropout1d(), nn.UpsamplingNearest2d(size=20), nn.Dropout3d()),
    ],
)
def resizing_layers(layers, *inputs):
    return in_turn(layers, *inputs)


@family(IMAGES + ",[1,2,3],[1,5,4,3,3]")
def resizing_functions(_, x, y, z, theta, grid):
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
        yield from (F.interpolate(y, (5, 9), mode=mode), F.interpolate(y, scale_factor=(0.7, 2.976744), mode=mode))
    yield F.interpolate(x, scale_factor=1.3, mode="linear", align_corners=True, recompute_scale_factor=True)
    yield from (F.interpolate(y, scale_factor=1.0), F.interpolate(z, z.shape[2:], mode="trilinear"))
    yield F.grid_sample(y, F.affine_grid(theta, (1, 6, 5, 4), False), "bicubic", "reflection", False)
    yield F.grid_sample(z, grid * 2 - 1, "nearest", "border", True)
    yield from (F.pad(x, (2, -1), value=1.3), F.pad(y, (1, 2, 3, 0), "circular"), F.pad(z, (1,) * 6, "replicate"))
    yield from (F.unfold(y, (2, 4), padding=2), F.fold(x, (4, 6), (1, 3)), F.pixel_shuffle(F.pixel_unshuffle(y, 4), 2))


@family(
    "[5,2,8],[7,2,8],[5,7],[1,9]i32",
    lambda: [
        *(nn.LSTM(8, 6, 2, bidirectional=True), nn.LSTM(12, 6, 2, bidirectional=True), nn.LSTM(8, 6, proj_size=3)),
        *(nn.GRU(8, 4, 2, batch_first=True, bias=False), nn.RNN(8, 4, nonlinearity="relu"), nn.Embedding(10, 4)),
        nn.MultiheadAttention(8, 2),
        nn.MultiheadAttention(8, 4, add_bias_kv=True, add_zero_attn=True, batch_first=True),
        nn.MultiheadAttention(8, 8, bias=False, kdim=4, vdim=4),
    ],
)
def sequence_layers(layers, x, y, mask, ids):
    first, state = layers[0](x)
    second, (h, c) = layers[1](first, state)
    yield from (second, h, c, layers[2](x)[0], *layers[3](x), *layers[4](x[:, 0]), layers[5](ids))
    yield from (*layers[6](x, y, y + 1, attn_mask=mask), *layers[7](x, x, x))
    yield layers[8](x, key := y[..., :4], key)[0]
    q, k = x.transpose(0, 1), y.transpose(0, 1)
    yield from (F.scaled_dot_product_attention(q, k, k, mask), F.scaled_dot_product_attention(q, q, q, is_causal=True))
    yield F.embedding(ids, torch.cat([x[:, 0], x[:, 1]]))


@family(RANKS)
def pointwise_math(_, *inputs):
    names = "abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor lgamma log log10 log1p neg positive"
    names += " reciprocal round rsqrt sign sin sinh sqrt square tan tanh trunc"
    for index, name in enumerate(names.split()):
        yield getattr(torch, name)(inputs[index % 5] * 0.9 + 0.05)
    v, x, *_ = inputs
    for name in "add sub mul div atan2 pow fmod remainder floor_divide logaddexp maximum minimum max min".split():
        yield getattr(torch, name)(x, v + 0.5)
    yield from (2 - x, 2 / x, 2**x, x**-0.5, x // 0.3, x % 0.3, x * 1, x + 0, torch.add(x, v, alpha=-2), x * 1e-12)
    yield from (torch.div(x, 0.1, rounding_mode="trunc"), x.clamp(0.2, 0.7), x.clamp(max=0.5), torch.acosh(x + 1))
    yield from (torch.where(x > v, x, v), torch.where(x <= 0.5, 1.0, x), x.masked_fill(x >= v, -torch.inf))
    yield from (x == x[0], x != 0.5, x < v, torch.logical_xor(x > 0.5, v > 0.5), torch.logical_not(x.round()))


@family("[3,8]i32,[8]i64,[3,8],[2,3,8]u8,[3,8]bool")
def integers_and_casts(_, i, j, x, small, flags):
    yield from (i & j, i | 3, i ^ j, ~i, i << 2, j >> 1, torch.bitwise_and(i, 5), torch.bitwise_left_shift(i, j))
    yield from (i // 3, i % 3, i / 2, i * 0.5, small * 50, torch.div(i - 5, 2, rounding_mode="trunc"), flags & (i > 2))
    yield from ((x * 10).int(), i.type_as(x), x.to(torch.float64) + j, x.half(), x.to("cpu", copy=True), flags.float())
    yield from (torch.arange(j[0] + 1), torch.arange(1, 5, 0.5) + x, torch.full((j[1] + 1, 2), 1.5), x.cumsum(1).long())
    yield from (torch.zeros_like(i), torch.ones_like(x), torch.full_like(x, 3), x.new_zeros(2, 3), i.new_full((2,), 7))


@family(RANKS)
def reductions(_, v, x, y, z, w):
    for name in ("sum", "mean", "amax", "amin", "std", "var", "logsumexp"):
        yield from (getattr(torch, name)(z, (1, 3), keepdim=True), getattr(torch, name)(w, -2))
    yield from (v.sum(), v.mean(), x.max(), *y.max(1), *z.min(-1, True), y.argmax(), z.argmin(2), y.prod(1))
    yield from (x.norm(), y.norm(1, 1), z.norm(dim=(2, 3), keepdim=True), y.std(1, unbiased=False), y.cumprod(2))
    yield from (*z.topk(3, 2, False), *x.sort(descending=True), F.pairwise_distance(x, x + v), (x > 0.5).any(1))


@family("[4],[3,4],[4,5],[2,3,4],[2,4,5],[2,1,2,5,3]")
def products(_, v, a, b, p, q, w):
    yield from (v @ v, a @ b, p @ v, w @ p, torch.mm(a, b), torch.mv(a, v), torch.bmm(p, q), torch.diag(v, 1))
    yield from (torch.addmm(b[0], a, b, beta=0.5, alpha=2), torch.baddbmm(b[0], p, q), torch.cross(p, p.flip(0), 1))
    yield from (torch.einsum("bij,bjk->bik", p, q), torch.einsum("...ij -> ...ji", w), torch.einsum("i,i", v, v))
    yield from (a.tril(), torch.outer(v, v))


@family(RANKS)
def rearrangements(_, v, x, y, z, w):
    yield from (v.view(4, -1), z.reshape(z.size(1), -1), w.flatten(1, 3), y.unflatten(2, (4, 4)), z.squeeze(), x.t())
    yield from (v.reshape_as(x[0].view(2, 8)), w.squeeze(0), y.unsqueeze(-1), w.permute(0, 2, 4, 1, 3).contiguous())
    yield from (z.transpose(1, 3), v.expand(3, -1), v.expand_as(y), x.repeat(2, 1, 3), x.tile(2), y.flip(0, 2))
    yield from (torch.cat([x, y[0]]), torch.cat([x]), torch.stack([v, x[1]], 1), *y.chunk(4, 1), *y.split([1, 5], 1))
    yield from (*z.split(5, 2), *x.unbind(), *v.tensor_split(3), *z.tensor_split((2, 5), 3), y.narrow(2, 3, 4))
    yield from (y.roll((1, -2), (1, 2)), v.roll(3), x.repeat_interleave(2, 0), v.repeat_interleave(2), x.clone())
    yield from (z[:, 1:5:2, ..., -3:], w[0, :, None, 2], y.select(1, -1), z[:, :, : z.size(2) // 2], v[20:])


@family("[6,9],[2,6,9],[3],[2,4]i64")
def indexing_and_writes(_, x, y, values, ids):
    rows = torch.tensor([4, 0, 2])
    yield from (x[rows], y[:, rows, rows + 1], x[x > 0.5], x.masked_select(x < 0.3), x.index_select(1, rows))
    yield from (x.gather(1, ids % 9), x.scatter_add(0, ids % 6, x), x.slice_scatter(y[0, :2], 0, 1, 5, 2))
    yield x.index_put((rows, rows), values, accumulate=True)
    a, b, canvas = x.clone(), y * 2, torch.zeros(2, 6, 9)
    early = a[1:3]
    a[2:4, ::2] += 1
    a[rows] = 0.25
    a[0].fill_(3)
    b[1, :, 2:5] = values
    b.transpose(1, 2)[:, 0].mul_(-1)
    b.view(-1)[::7] = 0
    canvas[0] = x
    canvas[..., 1:].clamp_(0.1, 0.9)
    yield from (a, early, b.relu_(), canvas)


@family("[2,64],[3,8,8],[3,8,8]c64,[4,2]")
def spectra(_, signal, x, z, pairs):
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
        data = x if kind in ("rfft", "ihfft") else z
        yield getattr(torch.fft, kind)(data, 6, 1, "ortho")
        yield getattr(torch.fft, f"{kind}2")(data)
        yield getattr(torch.fft, f"{kind}n")(data, (4, 5), (0, 2))
    window = torch.hann_window(16)
    spectrum = torch.stft(signal, 16, 4, window=window, return_complex=True)
    yield from (spectrum, torch.istft(spectrum, 16, 4, window=window, length=60), z.real, z.imag, z.abs())
    yield from (torch.view_as_real(z), torch.view_as_complex(pairs), torch.complex(x, x + 1), z * (1.5 - 2j) - 4j)
