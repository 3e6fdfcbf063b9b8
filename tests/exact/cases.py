"""One case or more for each rule of exact arithmetic, with inputs that are the same on every host.

A case names its inputs' shapes with one letter for each axis. Each letter stands for a seeded size, and a
digit for itself. A shape that starts with `+` has positive values, and one with `%` values between 0 and 1.
"""

import math
import os
import zlib

import numpy
import torch
from torch import nn
from torch.nn import functional as F

aten = torch.ops.aten
DEVICE = os.environ.get("EXACT_DEVICE", "cpu")
SIZES = {"a": (2, 5), "b": (3, 9), "c": (5, 12), "d": (5, 12), "k": (40, 90), "n": (900, 1700)}
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-40, -3e-45, 3e38, -3e38, 1.0, -1.0]


def _values(source, count, kind, values):
    """NumPy promises that a `RandomState` gives the same numbers for ever."""
    draws = source.random_sample([7, count])
    elements = (draws[0] + draws[1] + draws[2] - 1.5) * 2
    if values == "heavy-tailed":
        elements = numpy.ldexp(elements, numpy.floor((draws[3] - draws[4]) * 14).astype(int))
    if kind:
        elements = abs(elements) if kind == "+" else abs(elements) / (1 + abs(elements))
    if values == "special" and kind != "%":
        specials = numpy.array(SPECIALS)[(draws[5] * len(SPECIALS)).astype(int)]
        elements = numpy.where(draws[6] < 0.1, specials, elements)
    return elements.astype(numpy.float32)


def inputs_of(name, seed, values, dtype):
    source = numpy.random.RandomState(zlib.crc32(f"{name} {seed}".encode()))
    sizes = {
        letter: low + int(source.random_sample() * (high - low)) for letter, (low, high) in SIZES.items()
    }
    tensors = []
    for word in CASES[name][0].split():
        kind = word[0] if word[0] in "+%" else ""
        shape = [sizes.get(letter) or int(letter) for letter in word[len(kind) :]]
        elements = torch.from_numpy(_values(source, math.prod(shape), kind, values))
        tensors.append(elements.to(dtype).view(shape).to(DEVICE))
    return tensors


def results_of(name, inputs, has_all_gradients=True):
    """Returns a case's results, and then the gradients of its inputs."""
    torch.manual_seed(7)
    inputs = [tensor.detach().requires_grad_(name not in WITHOUT_GRADIENTS) for tensor in inputs]
    results = CASES[name][1](*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    roots = [result for result in results if result.requires_grad]
    if roots and (has_all_gradients or name not in WITH_CHANGING_GRADIENTS):
        weights = [(numbers(root.shape, 13) * 0.375 - 2.125).to(root.dtype) for root in roots]
        gradients = torch.autograd.grad(roots, inputs, weights, allow_unused=True)
        results += [gradient for gradient in gradients if gradient is not None]
    return [result.detach() for result in results]


def numbers(shape, limit):
    """Returns integers below `limit`, with repeats."""
    return (torch.arange(math.prod(shape), device=DEVICE) ** 2 * 7 // 3 % limit).view(shape)


def tied(x):
    return (x * 2).round()


def batch_norm(x, weight, bias, mean, variance, is_training=True):
    mean, variance = mean.detach().clone(), variance.detach().clone()
    return F.batch_norm(x, mean, variance, weight, bias, is_training, 0.3), mean, variance


def recurrent(kind, x, is_packed=False, **options):
    layer = kind(x.shape[-1], 6, device=DEVICE, dtype=x.dtype, **options)
    for parameter in layer.parameters():
        parameter.data = ((numbers(parameter.shape, 17) - 8) / 16).to(x.dtype)
    if is_packed:
        lengths = [len(x) - number % 3 for number in range(x.shape[1])]
        x = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    results = torch.utils._pytree.tree_leaves(layer(x))
    return [result for result in results if result is not None and result.is_floating_point()]


def optimized(kind, weights, grads, **options):
    weights = weights.clone()
    optimizer = kind([weights], lr=0.01, weight_decay=0.1, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7)
    for grad in grads:
        weights.grad = grad.clone(memory_format=torch.contiguous_format)
        optimizer.step()
        schedule.step()
    return weights


def clipped(*grads):
    weights = [torch.zeros_like(grad) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad.clone()
    return nn.utils.clip_grad_norm_(weights, 0.5), *[weight.grad for weight in weights]


def loss_scaler(grad):
    grad = grad.float().clone(memory_format=torch.contiguous_format)
    found, scale = torch.zeros(1, device=DEVICE), torch.full((1,), 3.0, device=DEVICE)
    torch._amp_foreach_non_finite_check_and_unscale_([grad], found, scale.reciprocal())
    torch._amp_update_scale_(scale, torch.ones(1, dtype=torch.int32, device=DEVICE), found, 1.7, 0.3, 2)
    return grad, found, scale


def under_autocast(x, weight, dtype):
    with torch.autocast(x.device.type, dtype):
        scores = F.layer_norm(F.linear(x.float(), weight.float()), [len(weight)])
        return scores, (scores @ weight.float()).softmax(-1), scores.to(dtype).sum(0)


def rotated(x, angles):
    x, angles = (
        tensor.to(torch.promote_types(x.dtype, torch.float32)).contiguous() for tensor in (x, angles)
    )
    turns = torch.polar(torch.ones_like(angles), angles.detach())
    return torch.view_as_real(torch.view_as_complex(x) * turns)


def blanks(x):
    made = [torch.empty(5, device=DEVICE), torch.empty_like(x), x.new_empty(3), x.new_empty_strided([2], [2])]
    made += [
        torch.empty_strided([3], [1], device=DEVICE),
        torch.empty_permuted([2, 3], [1, 0], device=DEVICE),
    ]
    return *made, x.new_ones(2).resize_(9), x.new_ones(2).resize_as_(x)


def moved(x):
    """Some kernels that only move elements would change a NaN on the way."""
    rows, is_even = numbers([7], len(x)), numbers(x.shape, 2) == 0
    assigned = x.clone()
    assigned[rows] = x[:1]
    return (
        *(assigned, x.flip(0), x.roll(3), x.repeat(2, 1), x.tril(), x.t().contiguous(), x[0].diag_embed()),
        *(torch.cat([x, x], 1), torch.stack([x, x]), F.pad(x, [1, 1], value=0.1), x.masked_select(is_even)),
        *(x.masked_scatter(is_even, x), x.index_fill(0, rows, 0.1), x.repeat_interleave(2, 1), x[1:, 2]),
    )


def into_outputs(x, y):
    outputs = [x.new_empty(0) for _ in range(5)]
    torch.stack([x, y], out=outputs[0])
    torch.add(x, y, alpha=0.3, out=outputs[1])
    torch.mm(x, y.T, out=outputs[2])
    torch.linspace(0, 1, 7, out=outputs[3])
    torch.max(x, 1, out=(outputs[4], x.new_empty(0, dtype=torch.int64)))
    return outputs


def resized(axes, mode, **options):
    size = [7, 13, 4][:axes]
    return "a2" + "cdb"[:axes], lambda x: F.interpolate(x, size, mode=mode, **options)


def padded(axes, mode):
    return "a2" + "cdb"[:axes], lambda x: F.pad(x, [1, 2] * axes, mode)


def classes(x):
    return numbers([len(x), *x.shape[2:]], x.shape[1])


def scatter_reduce(how):
    return "cd kd", lambda x, y: x.scatter_reduce(0, numbers(y.shape, len(x)), y, how)


def bag(mode):
    return "cd", lambda x: F.embedding_bag(numbers([4, 3], len(x)), x, mode=mode, padding_idx=2)


ON_ANY_VALUE = """
    neg abs floor ceil trunc round frac sign sgn reciprocal exp exp2 expm1 sigmoid sinh cosh tanh sin cos tan
    atan asinh erf erfc deg2rad rad2deg nan_to_num
"""
ACTIVATIONS = """
    relu relu6 leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink silu gelu elu celu selu
    softplus mish logsigmoid
"""

CASES = {
    **{name: ("ck", getattr(torch, name)) for name in ON_ANY_VALUE.split()},
    **{name: ("+ck", getattr(torch, name)) for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt")},
    **{name: ("%ck", getattr(torch, name)) for name in ("asin", "acos", "atanh", "erfinv", "logit")},
    **{name: ("ck", getattr(F, name)) for name in ACTIVATIONS.split()},
    **{
        name: ("ck k", getattr(torch, name))
        for name in ("add", "sub", "rsub", "mul", "div", "atan2", "hypot")
    },
    **{name: ("ck k", getattr(torch, name)) for name in ("maximum", "minimum", "logaddexp", "copysign")},
    **{name: ("ck k", getattr(torch, name)) for name in ("floor_divide", "remainder", "fmod", "dist")},
    "acosh": ("+ck", lambda x: (x + 1).acosh()),
    "with numbers": ("ck", lambda x: (x * 0.1, x / 3, 0.7 - x, x + 1e-3, x.round(decimals=1))),
    "with alpha": (
        "ck ck",
        lambda x, y: (x.add(y, alpha=0.3), x.sub(y, alpha=3), x.clone().add_(y, alpha=-2)),
    ),
    "div trunc": ("ck k", lambda x, y: torch.div(x, y, rounding_mode="trunc")),
    "addcmul": ("ck ck k", lambda x, y, z: x.addcmul(y, z, value=0.3)),
    "addcdiv": ("ck ck k", lambda x, y, z: x.addcdiv(y, z, value=-0.3)),
    "lerp": ("ck ck %k", lambda x, y, z: (x.lerp(y, 0.1), x.lerp(y, 0.9), x.lerp(y, z))),
    "pow": ("+ck", lambda x: (x**2, x**3, x**0.5, x**-0.5, x**1.7)),
    "pow of tensors": ("%ck +k", lambda x, y: (x**y, 0.9**y)),
    "xlogy": ("ck +ck", torch.xlogy),
    "clamp": ("ck", lambda x: (x.clamp(-0.3, 0.8), x.clamp_min(0), x.clamp_max(0), F.threshold(x, 0.2, 3))),
    "comparisons": ("ck", lambda x: (x == 1, x != 1, x < 0.1, x <= 0.1, x > 0.1, x >= 0.1)),
    "allclose": ("ck", lambda x: torch.tensor([torch.allclose(x, x + gap, 0, 0.3) for gap in (0.1, 1)])),
    "where": ("ck k", lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(x < 0, 0.1))),
    "conversions": (
        "ck",
        lambda x: (x.half(), x.bfloat16(), x.double(), x.bool(), x.new_ones(x.shape).copy_(x)),
    ),
    "to integers": ("ck", lambda x: (x.long(), x.int(), x.to(torch.uint8))),
    "complex": ("ck2 k", rotated),
    "gelu tanh": ("ck", lambda x: F.gelu(x, approximate="tanh")),
    "prelu": ("kc c", F.prelu),
    "glu": ("k6", F.glu),
    "sum": (
        "bck",
        lambda x: (x.sum(), x.sum(0), x.sum(-1), x.sum((0, 2), keepdim=True), x.nansum(1), x[0].trace()),
    ),
    "long sum": ("cn", lambda x: (x.sum(1), x.mean(1), x.norm(dim=1), x.var(1))),
    "mean": ("bck", lambda x: (x.mean(), x.mean((0, 2)), x.mean(1))),
    "moments": (
        "bck",
        lambda x: (x.var(2), x.std(2, correction=0), *torch.var_mean(x, 0), *torch.std_mean(x, 1)),
    ),
    "norms": ("bck", lambda x: [*[x.norm(p, 2) for p in (0, 1, 2, 3, math.inf)], aten.norm(x, 2, [1])]),
    "prod": ("kb", lambda x: (x.prod(1), x.cumprod(1))),
    "logsumexp": ("ck", lambda x: x.logsumexp(1)),
    "cumsum": ("ck", lambda x: (x.cumsum(1), x.cumsum(0))),
    "softmax": ("bck", lambda x: (x.softmax(-1), x.softmax(1))),
    "log_softmax": ("bck", lambda x: (x.log_softmax(-1), x.log_softmax(0))),
    "mm": ("ck kd", torch.mm),
    "long mm": ("cn nd", torch.mm),
    "bmm": ("ack akd", torch.bmm),
    "linear": ("ack dk d", F.linear),
    "scaled products": ("cd ack akd", lambda z, x, y: (z.baddbmm(x, y, beta=0.3, alpha=2), z.addbmm(x, y))),
    "vectors": ("ck k c", lambda m, v, w: (m @ v, w.addmv(m, v), v @ v, v.vdot(v), m.addr(w, v))),
    "attention": ("2kc 2kc 2kd", lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)),
    "grouped attention": (
        "a4bc a2dc a2dc bd",
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask > -1, scale=0.3, enable_gqa=True),
    ),
    "conv1d": ("a4k 623 6", lambda *x: F.conv1d(*x, stride=3, padding=2, dilation=2, groups=2)),
    "conv2d": ("a3ck 4333 4", lambda *x: F.conv2d(*x, padding=1)),
    "strided conv2d": ("abcd 4b23", lambda *x: F.conv2d(*x, stride=(3, 2), padding=(0, 3))),
    "depthwise conv2d": ("a4cd 4133 4", lambda *x: F.conv2d(*x, groups=4)),
    "conv3d": ("a2bcd 32223 3", lambda *x: F.conv3d(*x, stride=2)),
    "transposed conv2d": ("a4cd 4332 6", lambda *x: F.conv_transpose2d(*x, (2, 3), 1, (1, 2), 2)),
    "avg_pool2d": ("a3cd", lambda x: (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, 3, 1, True, False))),
    "avg_pool3d": ("a2bcd", lambda x: F.avg_pool3d(x, 2, divisor_override=5)),
    "adaptive averages": ("a2bcd", lambda x: (F.adaptive_avg_pool2d(x[0], 3), F.adaptive_avg_pool3d(x, 2))),
    "max_pool2d": ("a3cd", lambda x: F.max_pool2d(tied(x) + x * 0, 3, 2, 1, return_indices=True)),
    "max_pool3d": ("a2bcd", lambda x: F.max_pool3d(x, 2, 1, ceil_mode=True)),
    "adaptive maxima": ("a2bcd", lambda x: (F.adaptive_max_pool2d(x[0], 3), F.adaptive_max_pool3d(x, 2))),
    **{f"{mode} {axes}d": resized(axes, mode) for mode in ("nearest", "nearest-exact") for axes in (1, 2, 3)},
    "linear resize": resized(1, "linear"),
    "bilinear resize": resized(2, "bilinear", align_corners=True),
    "trilinear resize": resized(3, "trilinear"),
    "bicubic resize": resized(2, "bicubic"),
    "antialiased bilinear": resized(2, "bilinear", antialias=True),
    "antialiased bicubic": resized(2, "bicubic", antialias=True),
    **{f"{mode} {axes}d": padded(axes, mode) for mode in ("reflect", "replicate") for axes in (1, 2, 3)},
    "unfold": ("a2cd", lambda x: (F.unfold(x, 3, padding=1), x.unfold(2, 3, 1))),
    "layer_norm": ("bck k k", lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine)),
    "group_norm": ("a6cd 6 6", lambda x, *affine: F.group_norm(x, 2, *affine)),
    "batch_norm": ("adck d d d +d", batch_norm),
    "batch_norm in use": ("bkc k k k +k", lambda *x: batch_norm(*x, is_training=False)),
    "instance_norm": ("abk", F.instance_norm),
    "rms_norm": ("ck k", lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5)),
    "weight_norm": ("kc k1", torch._weight_norm),
    "cross_entropy": ("kc +c", lambda x, w: F.cross_entropy(x, classes(x), w.detach(), ignore_index=2)),
    "smoothed cross_entropy": (
        "acbd",
        lambda x: F.cross_entropy(x, classes(x), reduction="none", label_smoothing=0.1),
    ),
    **{name: ("ck ck", getattr(F, name)) for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")},
    "soft_margin_loss": ("ck ck", lambda x, y: F.soft_margin_loss(x, y.detach().sign(), reduction="sum")),
    "binary_cross_entropy": ("%ck %ck", lambda x, y: F.binary_cross_entropy(x, y.detach())),
    "with logits": (
        "ck %ck +k",
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y.detach(), pos_weight=w.detach()),
    ),
    "logits in inference": ("ck %ck", torch.inference_mode()(F.binary_cross_entropy_with_logits)),
    "kl_div": ("ck %ck", lambda x, y: F.kl_div(x, y.detach(), reduction="batchmean")),
    "extremes": ("ck", lambda x: (x.max(), x.min(), x.amax(0), x.amin(1), *x.detach().aminmax(dim=1))),
    "places": ("ck", lambda x: (*tied(x).max(1), *tied(x).min(0), tied(x).argmax(1), tied(x).argmin())),
    "running extremes": ("ck", lambda x: (*tied(x).cummax(1), *tied(x).cummin(0))),
    "sort": (
        "ck",
        lambda x: (*tied(x).sort(stable=True), *tied(x).sort(stable=True, dim=0, descending=True)),
    ),
    "selection": ("ck", lambda x: (x.topk(5)[0], x.kthvalue(3)[0], x.median(), x.median(1)[0])),
    "selection with ties": (
        "ck",
        lambda x: (*tied(x).topk(9), *tied(x).sort(), *tied(x).kthvalue(7), *tied(x).median(1)),
    ),
    "unique": ("ck", lambda x: tied(x).unique(return_inverse=True, return_counts=True)),
    "embedding": ("cd", lambda x: F.embedding(numbers([9, 11], len(x)), x, 1, scale_grad_by_freq=True)),
    "embedding with max_norm": ("cd", lambda x: F.embedding(numbers([9], len(x)), x.clone(), max_norm=1.0)),
    **{f"embedding_bag {mode}": bag(mode) for mode in ("sum", "mean", "max")},
    "gather": (
        "cd",
        lambda x: (x.gather(1, numbers([3, 60], x.shape[1])), x[numbers([40], 3)], x.take(numbers([50], 9))),
    ),
    "index_select": ("cd", lambda x: x.index_select(1, numbers([70], x.shape[1]))),
    "index_add": ("cd ck", lambda x, y: x.index_add(1, numbers(y.shape[1:], x.shape[1]), y, alpha=0.5)),
    "index_put": ("cd kd", lambda x, y: x.index_put([numbers([len(y)], len(x))], y, accumulate=True)),
    "scatter_add": ("cd kd", lambda x, y: x.scatter_add(0, numbers(y.shape, len(x)), y)),
    **{f"scatter_reduce {how}": scatter_reduce(how) for how in ("sum", "mean", "amax", "amin")},
    "writes to one place": (
        "cd kd",
        lambda x, y: (
            x.scatter(0, numbers(y.shape, len(x)), y),
            x.index_copy(0, numbers([len(y)], len(x)), y),
            x.index_put([numbers([len(y)], len(x))], y),
            x.put(numbers(y.shape, 9), y),
        ),
    ),
    "ranges": (
        "1",
        lambda x: (torch.arange(-1, 9, 0.1, device=DEVICE), torch.linspace(0.1, 7, 99, device=DEVICE)),
    ),
    "moves": ("ck", moved),
    "blanks": ("bc", blanks),
    "lstm": ("cbd", lambda x: recurrent(nn.LSTM, x, num_layers=2, bidirectional=True, batch_first=True)),
    "packed lstm": ("cbd", lambda x: recurrent(nn.LSTM, x, True, proj_size=3, bidirectional=True)),
    "gru": ("cbd", lambda x: recurrent(nn.GRU, x, bias=False)),
    "rnn": ("cbd", lambda x: recurrent(nn.RNN, x) + recurrent(nn.RNN, x, True, nonlinearity="relu")),
    "cells": ("kd", lambda x: [part for kind in (nn.LSTMCell, nn.GRUCell) for part in recurrent(kind, x)]),
    "bfloat16 autocast": ("ck dk", lambda x, weight: under_autocast(x, weight, torch.bfloat16)),
    "float16 autocast": ("ck dk", lambda x, weight: under_autocast(x, weight, torch.float16)),
    "clipping": ("ck k n", clipped),
    "loss scaler": ("ck", loss_scaler),
    "dropout": ("ck", lambda x: (F.dropout(x, 0.3), F.dropout1d(x, 0.5))),
    "dropout in place": ("ck", lambda x: F.dropout(x.clone(), 0.3, inplace=True)),
    "cholesky": (
        "acc",
        lambda x: torch.linalg.cholesky_ex(
            x.tril(-1).clamp(-3, 3) / 64 + x.new_ones(x.shape[:2]).diag_embed()
        ),
    ),
    "qr": ("akc cd", lambda tall, other: (*torch.linalg.qr(tall), *torch.linalg.qr(other))),
    "random initialisers": (
        "ck",
        lambda x: (nn.init.trunc_normal_(x.clone(), std=0.02), nn.init.orthogonal_(x.float().clone())),
    ),
    "random shapes": (
        "%ck",
        lambda x: (
            x.clone().log_normal_(),
            x.clone().cauchy_(),
            torch._standard_gamma(x * 3 + 0.1),
            torch._sample_dirichlet(x + 0.1),
        ),
    ),
    "into outputs": ("ck ck", into_outputs),
    "random like": ("ck", lambda x: (torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 3, 9))),
    "random in place": (
        "ck",
        lambda x: (
            x.clone().uniform_(-2, 3),
            x.clone().normal_(1, 2),
            x.clone().exponential_(2),
            x.clone().bernoulli_(0.3),
            x.clone().random_(5),
        ),
    ),
    "random from tensors": (
        "%ck",
        lambda x: (x.bernoulli(), torch.normal(x, x), x.multinomial(3), x.multinomial(9, True)),
    ),
    "random anew": (
        "1",
        lambda x: (
            *[draw([99], device=DEVICE) for draw in (torch.rand, torch.randn)],
            torch.randint(-5, 10**12, [99], device=DEVICE),
            torch.randperm(99, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(3)),
        ),
    ),
}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": (torch.optim.Adam, {"amsgrad": True}),
    "adamw": (torch.optim.AdamW, {"maximize": True}),
}
for _name, (_kind, _options) in OPTIMIZERS.items():
    for _form in ("plain", "foreach", "fused"):
        _all = _options if _form == "plain" else {**_options, _form: True}
        CASES[f"{_name} {_form}"] = (
            "n 4n",
            lambda *x, kind=_kind, options=_all: optimized(kind, x[0].contiguous(), x[1], **options),
        )

RANDOM = {name for name in CASES if name.startswith(("random", "dropout"))}
#: Stock torch leaves these results open, or defines them in another way.
WITHOUT_REFERENCE = {*RANDOM, "blanks", "to integers", "selection with ties", "writes to one place"}
WITHOUT_REFERENCE |= {"bfloat16 autocast", "float16 autocast"}
WITHOUT_GRADIENTS = {name for name in CASES if name.startswith(("random", *OPTIMIZERS))}
WITHOUT_GRADIENTS |= {"cholesky", "qr", "into outputs"}
WITHOUT_GRADIENTS |= {"floor_divide", "unique", "clipping", "loss scaler", "blanks", "writes to one place"}
#: torch's releases compose these gradients from other operators, so only the results are frozen.
WITH_CHANGING_GRADIENTS = {"clamp", "prod"}
