"""What becomes a kernel, and what is fused into it."""

import pytest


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
    assert not report.left and fused(report)["stem.0"] == ("conv2d", "batch_norm", "hardtanh")
    assert fused(report)["head.0"] == ("linear", "batch_norm", "hardswish")
    assert fast(torch.randn(2, 3, 12, 12))[0].is_contiguous()


def test_products_with_derived_weights_are_replaced_and_others_explained(torch, nn, module, optimized):
    def forward(self, x):
        return torch.addmm(self.bias, x @ (2 * self.weight).T, self.weight) @ x.T, self.wide(x.double())

    weights = {"weight": nn.Parameter(torch.randn(9, 4)), "bias": nn.Parameter(torch.randn(4))}
    _, report = optimized(module(forward, **weights, wide=nn.Linear(4, 4).double()), torch.randn(3, 4))
    assert sorted(entry.op for entry in report.replaced if "m" in entry.op) == ["addmm", "matmul", "matmul"]
    assert "linear in wide: there is no such kernel for torch.float64" in str(report)


def test_channel_shuffles_as_a_module_and_written_out(torch, nn, module, optimized):
    def forward(self, x):
        n, _, h, w = x.shape
        return self.shuffle(x), x.view(n, 2, 9, h, w).transpose(1, 2).contiguous().view(n, 18, h, w)

    x = torch.randn(2, 18, 5, 3)
    calls = x, x.contiguous(memory_format=torch.channels_last)
    _, report = optimized(module(forward, shuffle=nn.ChannelShuffle(3)), *calls, tolerance=0)
    assert fused(report)["shuffle"] == ("channel_shuffle",) and not report.left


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
def test_recurrent_layers_with_and_without_a_state_and_a_batch(torch, nn, optimized, graphs, kind, options):
    model, is_cell = getattr(nn, kind)(6, 20, **options).eval(), kind.endswith("Cell")
    calls = []
    for x in (torch.randn(7, 3, 6), torch.randn(4, 6)):
        x = x[0] if is_cell else x
        calls += [x, (x, model(x) if is_cell else model(x)[1])]
    _, report = optimized(model, *calls, *([] if is_cell else [torch.randn(2, 1, 6)]))
    assert len(graphs) == len(calls)
    assert kind.lower().replace("cell", "_cell") in [entry.op for entry in report.replaced] and not report.left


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


@pytest.mark.parametrize(
    "weights", ["s8", pytest.param({"group": 32, "scale_dtype": "f16"}, marks=pytest.mark.thorough)]
)
def test_weights_are_compressed_as_for_a_session_or_reported(torch, nn, module, client, weights):
    from kernelgen_client.onnx import InferenceSession
    from kernelgen_client.torch import optimize, report

    def forward(self, x):
        return self.layer(x), self.small(x), self.conv(x[None]), x @ x

    layers = {"layer": nn.Linear(64, 48, bias=False), "small": nn.Linear(64, 2), "conv": nn.Conv1d(64, 4, 1)}
    model, x = module(forward, **layers), torch.randn(64, 64)
    fast = optimize(model, x, weights=weights, client=client)
    config = {
        "op": "graph", "opset": 21, "inputs": [{"name": "x", "shape": [None, 64]}], "outputs": ["y"],
        "weights": [{"name": "w", "shape": [64, 48]}],
        "nodes": [{"op": "MatMul", "inputs": ["x", "w"], "outputs": ["y"]}],
    }  # fmt: skip
    tables, dtype = {"w": model.layer.weight.detach().T.numpy()}, "s8" if weights == "s8" else "u4"
    (expected,) = InferenceSession(config, client=client, weights=dtype, initializers=tables).run(
        None, {"x": x.numpy()}
    )
    torch.testing.assert_close(fast(x)[0], torch.from_numpy(expected))
    assert (fast(x)[0] - model(x)[0]).abs().max() > 1e-3
    reasons = {entry.layer: entry.reason for entry in report(fast).left}
    assert reasons.keys() == {"small", "conv", ""} and "too small" in reasons["small"]


@pytest.mark.thorough
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer_layer(torch, nn, optimized, norm_first):
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first), torch.randn(2, 5, 16)
    padding, causal = torch.ones(2, 5, dtype=torch.bool).triu(3), torch.ones(5, 5, dtype=torch.bool).triu(1)
    _, report = optimized(model.eval(), x, (x, None, padding), (x, causal, padding))
    assert report.replaced and not report.left
    assert not optimized(model.self_attn, (x, x, x, padding))[1].left
