"""What becomes a kernel, and what is fused into it."""

import pytest

from support import needs


def fused(report):
    return {entry.layer: (entry.op, *entry.fused) for entry in report.replaced}


def test_a_residual_network_at_other_batches_and_sizes(torch, nn, module, optimized):
    def forward(self, x):
        x = self.stem(x)
        y = self.norm(self.conv(x))
        y += self.shortcut(x)
        y = y.relu_()
        return y, self.head(y.view(y.shape[0], 24, -1).mean(-1)), y.view(y.shape[0], -1)

    model = module(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 16, (3, 4), padding="same"), nn.BatchNorm2d(16), nn.ReLU6(inplace=True)),
        conv=nn.Conv2d(16, 24, 3, 2, 1, groups=2, bias=False),
        norm=nn.BatchNorm2d(24, affine=False),
        shortcut=nn.Sequential(nn.Conv2d(16, 24, 1, 2), nn.BatchNorm2d(24)),
        head=nn.Sequential(nn.Linear(24, 10), nn.BatchNorm1d(10), nn.Dropout(), nn.Hardswish()),
    )
    fast, report = optimized(model, torch.randn(2, 3, 12, 12), torch.randn(5, 3, 9, 14))
    assert fused(report) == {
        "stem.0": ("conv2d", "batch_norm", "hardtanh"),
        "conv": ("conv2d", "batch_norm", "add", "relu"),
        "shortcut.0": ("conv2d", "batch_norm"),
        "head.0": ("linear", "batch_norm", "hardswish"),
    }
    assert [entry.op for entry in report.left] == ["mean"]
    assert fast(torch.randn(2, 3, 12, 12))[0].is_contiguous()


def test_each_activation_and_arithmetic_op(torch, nn, module, optimized):
    functional, scale = nn.functional, torch.rand(20)
    fusable = [
        functional.gelu,
        lambda y: functional.gelu(y, approximate="tanh"),
        lambda y: functional.softplus(functional.elu(functional.leaky_relu(y, 0.2), 0.5), 2),
        lambda y: functional.mish(functional.silu(y)).tanh().sigmoid().log().abs().sqrt().exp().square(),
        lambda y: functional.hardsigmoid(functional.relu6(y.clamp(-0.5, 1))),
        lambda y: torch.maximum(scale * (y - 3) / 2, -scale),
    ]
    others = [
        lambda y: scale - y,
        lambda y: torch.add(y, scale, alpha=2),
        lambda y: y * scale[:5, None],
        lambda y: y * y,
    ]

    def forward(self, x):
        return [after(layer(x)) for after, layer in zip(fusable + others, self.layers, strict=True)]

    _, report = optimized(module(forward, layers=nn.ModuleList(nn.Linear(8, 20) for _ in range(10))), torch.randn(5, 8))
    assert [len(entry.fused) for entry in report.replaced] == [1, 1, 3, 9, 3, 4, 0, 0, 0, 0]


def test_batch_norm_over_another_axis_is_not_fused(torch, nn, module, optimized):
    model = module(lambda self, x: self.norm(self.layer(x)), layer=nn.Linear(6, 6), norm=nn.BatchNorm1d(6))
    assert fused(optimized(model, torch.randn(2, 6, 6))[1]) == {"layer": ("linear",)}


def test_products_with_derived_weights_are_replaced_and_others_explained(torch, nn, module, optimized):
    def forward(self, x):
        return torch.addmm(self.bias, x @ (2 * self.weight).T, self.weight) @ x.T, self.wide(x.double())

    weights = {"weight": nn.Parameter(torch.randn(9, 4)), "bias": nn.Parameter(torch.randn(4))}
    _, report = optimized(module(forward, **weights, wide=nn.Linear(4, 4).double()), torch.randn(3, 4))
    assert [entry.op for entry in report.replaced] == ["matmul", "addmm"]
    assert "matmul in (model): its weights depend on the input" in str(report)
    assert "linear in wide: there is no such kernel for torch.float64" in str(report)


def test_channel_shuffles_as_a_module_and_written_out(torch, nn, module, optimized):
    def forward(self, x):
        n, _, h, w = x.shape
        return self.shuffle(x), x.view(n, 2, 9, h, w).transpose(1, 2).contiguous().view(n, 18, h, w)

    x = torch.randn(2, 18, 5, 3)
    calls = x, x.contiguous(memory_format=torch.channels_last)
    _, report = optimized(module(forward, shuffle=nn.ChannelShuffle(3)), *calls, tolerance=0)
    assert fused(report) == {"shuffle": ("channel_shuffle",), "": ("channel_shuffle",)} and not report.left


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        ("GRU", {"bias": False}),
        ("RNN", {"nonlinearity": "relu"}),
        ("LSTMCell", {}),
        ("GRUCell", {}),
    ],
)
def test_recurrent_layers_with_and_without_a_state_and_a_batch(torch, nn, optimized, kind, options):
    model, is_cell = getattr(nn, kind)(6, 20, **options).eval(), kind.endswith("Cell")
    calls = []
    for x in (torch.randn(7, 3, 6), torch.randn(4, 6)):
        x = x[0] if is_cell else x
        calls += [x, (x, model(x) if is_cell else model(x)[1])]
    _, report = optimized(model, *calls)
    assert fused(report) == {"": (kind.lower(),)} and not report.left


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_calls_without_a_kernel_still_run(torch, nn, module, optimized):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [4, 2])
        return self.head(self.projected(x)[0]), self.packed(packed)[1]

    model = module(forward, projected=nn.LSTM(6, 8, proj_size=4), packed=nn.GRU(6, 20), head=nn.Linear(4, 2))
    _, report = optimized(model, torch.randn(4, 2, 6))
    assert fused(report)["head"] == ("linear",)
    assert "projected: the rnn kernel has no projection" in str(report) and "PackedSequence" in str(report)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 2e-3)])
def test_sixteen_bit_linear_layers(torch, nn, module, optimized, dtype, tolerance):
    model = module(lambda self, x: self.layer(x).relu() + x, layer=nn.Linear(24, 24)).to(getattr(torch, dtype))
    _, report = optimized(model, torch.randn(2, 3, 24).to(getattr(torch, dtype)), tolerance=tolerance)
    assert fused(report) == {"layer": ("linear", "relu", "add")}


@pytest.mark.parametrize(("weights", "step"), [("s8", 1 / 127), ({"dtype": "u4", "quantize": 32}, 2 / 15)])
def test_compressed_weights_are_rounded_by_at_most_half_a_step(torch, nn, client, weights, step):
    from kernelgen_client.torch import optimize

    model, identity = nn.Linear(64, 48, bias=False), torch.eye(64)
    error = optimize(model, identity, weights=weights, client=client)(identity) - model.weight.T
    assert step / 8 < error.abs().max() / model.weight.abs().max() < step * 0.51


def test_a_transformers_encoder_at_other_lengths(torch, optimized):
    transformers = needs.module("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, initializer_range=0.2, **sizes)).eval()
    calls = [
        {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape, dtype=torch.long).tril(2)}
        for shape in [(2, 7), (3, 11)]
    ]
    fast, report = optimized(model, *calls)
    assert [entry.fused for entry in report.replaced] == [(), (), (), ("add",), ("gelu",), ("add",), ("tanh",)]
    assert isinstance(fast, transformers.BertModel) and fast.config is model.config


def test_pytorchs_own_transformer_layer(torch, nn, optimized):
    _, report = optimized(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16))
    assert len(report.replaced) == 4
