"""Each translation against eager PyTorch. A family of ops is one model, whose graph then serves other sizes."""

import math

import pytest


def pointwise(torch, F):
    names = "abs acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p log2 log10 neg reciprocal rsqrt"
    names += " sigmoid sin sinh sqrt tan tanh floor ceil round trunc sign isnan isinf nan_to_num square frac"
    return [lambda x, name=name: getattr(torch, name)(x) for name in names.split()]


def activations(torch, F):
    names = (
        "relu relu6 silu gelu mish hardswish hardsigmoid hardtanh elu celu selu leaky_relu softplus logsigmoid softsign"
    )
    return [
        *(getattr(F, name) for name in names.split()),
        lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, 2, 1) + F.celu(x, 0.5) + F.threshold(x, 0.5, 3),
        lambda x: F.prelu(x, x.new_full((4,), 0.25)),
        lambda x: F.glu(x, 1),
    ]


def arithmetic(torch, F):
    def whole(x):
        return (x.nan_to_num(0, 0, 0) * 4).long()

    return [
        lambda x: (torch.add(x, x[:1], alpha=2), 3 - x, x / x.flip(1), x.addcmul(x, x, value=2), x.lerp(x * x, 0.25)),
        lambda x: (x**3, x**-0.5, 2**x, x.abs() ** x, x % 0.75, x.fmod(0.75), x.clamp(min=x[:, :1]), x.minimum(-x)),
        lambda x: (whole(x) // 3, whole(x) % -3, whole(x).div(-3, rounding_mode="trunc"), whole(x) / 2, whole(x) ** 2),
        lambda x: (whole(x).int() + 1.5, whole(x) > 0.5, whole(x).to(torch.int8) * whole(x), whole(x) & 5, ~whole(x)),
        lambda x: ((x > 0) + (x < -1), (x > 0) * 2, (x >= 0) ^ (x != 1), x.logical_and(x > 1), (x > 0) > (x > 1)),
        lambda x: (torch.where(x > 0, x, 2), x.masked_fill(x[:1] < 0, -math.inf), x.double() * 0.1, x.bool()),
        lambda x: (x.bfloat16() * 1.01, x.half() + x, x.bfloat16().float(), x.half() > 0.3),
        lambda x: (x * x.shape[2], x / x.shape[3] ** 0.5, x + x.shape[2] // 2 - x.shape[3] % 3),
    ]


def reductions(torch, F):
    return [
        lambda x: (x.sum(), x.sum((1, -1), True), x.mean(2), x.prod(1), x.amax((0, 2)), x.min(), (x > 0).sum(1)),
        lambda x: (*x.max(1), *x.min(-1, True), x.argmax(), x.argmin(2), (x > 0).any(1), (x > 0).all(), x.any((1, 2))),
        lambda x: (x.var(1), x.std((1, 2), correction=0), *torch.var_mean(x, 3, keepdim=True), x.logsumexp(1)),
        lambda x: (x.norm(dim=1), x.norm(1, 2), x.norm(math.inf, 3), F.normalize(x), x.cumsum(2), (x > 0).cumsum(-1)),
        lambda x: (x.softmax(1), x.log_softmax(-1), F.layer_norm(x, x.shape[2:]), F.rms_norm(x, x.shape[3:])),
        lambda x: (F.group_norm(x, 2, x.new_full((4,), 2), x.new_ones(4)), F.instance_norm(x)),
    ]


def shapes(torch, F):
    def assigned(x):
        y = x.clone()
        y[:, 1], y[:, :, 1:-1], y[..., ::2] = 1, x[:, :, :1], x[..., ::2] * 2
        y[y > 1] = 0
        return y

    return [
        lambda x: (x.permute(0, 2, 3, 1).reshape(len(x), -1), x[:, 1:, -3:, ::2], x[:, -1], x[:, :1].squeeze(1)),
        lambda x: (*x.chunk(2, 1), *x.split([1, x.shape[2] - 1], 2), *x.unbind(1)[:2], x[:, :1].expand(-1, 3, -1, -1)),
        lambda x: (torch.cat([x, x.new_zeros(0), x > 0], 2), torch.stack([x, -x], -1), x.repeat(2, 1, 1, 2, 1)),
        lambda x: (x.flip(1, 3), x.roll((1, -2), (1, 2)), x.roll(3), x.tril(-1), x.triu(), assigned(x)),
        lambda x: (
            F.pad(x, (1, -1, 0, 2), value=3),
            F.pad(x, (2, 1, 0, 1), "reflect"),
            F.pad(x, (2, 1, 0, 1), "replicate"),
        ),
        lambda x: (F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, :4, :4], 2)),
        lambda x: (x + torch.arange(x.shape[3]), x[..., :4] + torch.arange(0, 1, 0.25) + torch.tensor([1, 2, 3, 4])),
        lambda x: (x + torch.ones_like(x), x + torch.full((x.shape[2], 1), 2), x[:, :, :4, :4] + torch.eye(4)),
    ]


def indexing(torch, F):
    rows, columns = torch.tensor([[2], [0], [-1]]), torch.tensor([1, 3])

    def put(x, accumulate):
        return x.index_put((torch.tensor([0]), rows[:2], columns), x[0, 0, :2], accumulate)

    return [
        lambda x: (x[:, rows], x[:, :, rows, columns], x[:, rows, :, columns], x[:, columns, columns]),
        lambda x: (x.index_select(2, columns), x.gather(1, (x[:, :2] > 0).long()), F.embedding((x > 0).int(), x[0, 0])),
        lambda x: (
            x.scatter(1, (x[:, :1] > 0).long(), x),
            x.scatter(3, (x > 0).long(), 2),
            put(x, False),
            put(x, True),
        ),
        lambda x: (
            x.scatter_add(2, (x > 0).long(), x),
            x.index_copy(2, columns, x[:, :, :2]),
            x.index_fill(1, columns, 1),
        ),
    ]


def windows(torch, F):
    w = torch.randn(4, 2, 3, 2)
    return [
        lambda x: (F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), 2), F.conv1d(x[:, :2, 0], w[..., 0])),
        lambda x: (F.conv_transpose2d(x, w, None, 2, 1, 1), F.conv3d(x[:, None], w[:, None])),
        lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[:, 0], 2), F.max_pool3d(x, 2)),
        lambda x: (
            F.avg_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 1, 1, False, False),
        ),
        lambda x: (F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool2d(x, 1), F.unfold(x, 2)),
    ]


def resizing(torch, F):
    return [
        lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 3), mode="nearest-exact")),
        lambda x: (
            F.interpolate(x, (9, 4), mode="bilinear"),
            F.interpolate(x, (3, 8), mode="bicubic", align_corners=True),
        ),
    ]


def products(torch, F):
    def attention(x, **options):
        return F.scaled_dot_product_attention(x[..., :4], *[x[:, :2, :, 1:5]] * 2, enable_gqa=True, **options)

    return [
        lambda x: (x @ x.mT, x[0, 0] @ x[0, 0, 0], torch.einsum("bchw,bdhw->bcd", x, x)),
        lambda x: torch.baddbmm(x[0, :, :, :1], x[0], x[0].mT, beta=0.5, alpha=2),
        lambda x: (
            attention(x, is_causal=True),
            attention(x, scale=0.3, attn_mask=x[:, :, :, :1] * x[:, :, None, :, 1] > 0),
        ),
        lambda x: attention(x, attn_mask=(x[:, :1, :, :1] > 0).expand(-1, -1, -1, x.shape[2])),  # rows with no key
        lambda x: F.scaled_dot_product_attention(x[0], x[0], x[0], x[0, :, :, :1] > 0),
    ]


FAMILIES = [pointwise, activations, arithmetic, reductions, shapes, indexing, windows, resizing, products]


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_ops(torch, nn, module, optimized, family):
    functions = family(torch, nn.functional)
    calls = [torch.randn(2, 4, 5, 6), torch.randn(1, 4, 8, 7)]
    if family in (pointwise, activations, arithmetic):
        calls[0][0, 0, 0] = torch.tensor([0, -0.0, 1e-9, 2.5, math.nan, 30])
    _, report = optimized(module(lambda self, x: [function(x * 1) for function in functions]), *calls)
    assert not [entry for entry in report.left if "needs no input" not in entry.reason]


def test_rare_values_in_pooling_and_attention(torch, nn, module, optimized):
    def forward(self, x, mask):
        return nn.functional.max_pool2d(x, 2), nn.functional.scaled_dot_product_attention(*[x[:, 1:]] * 3, mask)

    x, mask = torch.randn(1, 2, 4, 4), torch.ones(4, 4, dtype=torch.bool).tril(-1)
    x[0, 0, 1, 1] = math.nan
    fast, report = optimized(module(forward), (x, mask))
    pooled, attended = fast(x, mask)
    assert pooled[0, 0, 0, 0].isnan() and not attended[0, 0, 0].any() and not report.left
