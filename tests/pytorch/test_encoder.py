"""`nn.TransformerEncoder` gives what eager PyTorch gives at padded positions."""

import pytest

from kernelgen_client.onnx import InferenceSession
from support.machines import BEST

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


@pytest.fixture
def encoder(nn):
    def make(kind=nn.TransformerEncoder, **options):
        return kind(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1, **options).eval()

    return make


@pytest.fixture
def calls(torch):
    """With padding at the ends of rows, where NaN must not matter; with a row of padding alone; and with a hole."""

    def call(*rows):
        padding = torch.tensor([[mark == "." for mark in row] for row in rows])
        return {"src": torch.randn(*padding.shape, 16), "src_key_padding_mask": padding}

    made = [call("xxx..", "xxxx.", "x...."), call("xxxx", "...."), call("x.x.", "xx..")]
    made[0]["src"][0, -1] = torch.nan
    return made


def test_padding_is_zero_where_eager_pytorch_leaves_it_out(encoder, calls, optimized, graphs):
    fast, report = optimized(encoder(), *calls)
    assert not fast(**calls[0])[0, 3:].any() and fast(**calls[2]).all()
    assert not report.left and len(graphs) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"mask_check": False}, {"enable_nested_tensor": False}])
def test_the_encoders_options(encoder, calls, optimized, options):
    assert not optimized(encoder(**options), *calls[:: 1 if "mask_check" in options else 2])[1].left


@pytest.mark.thorough
def test_a_final_norm_a_float_mask_and_an_attention_mask(torch, nn, encoder, calls, optimized):
    model, (x, padding) = encoder(norm=nn.LayerNorm(16)), calls[0].values()
    nn.init.normal_(model.norm.bias)
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    optimized(model, (x, None, padding), (x, None, padding * -1e4), (x.nan_to_num(), causal, padding))


@pytest.mark.thorough
def test_a_subclass_a_whole_transformer_and_hooks(torch, nn, encoder, calls, optimized):
    class Pooled(nn.TransformerEncoder):
        def forward(self, src, src_key_padding_mask):
            return super().forward(src, src_key_padding_mask=src_key_padding_mask).mean(1)

    assert not optimized(encoder(Pooled), *calls)[1].left
    optimized(nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval(), calls[0] | {"tgt": torch.randn(3, 2, 16)})
    (hooked := encoder()).layers[0].linear1.register_forward_hook(lambda *_: None)
    optimized(hooked, calls[0])


@pytest.mark.thorough
def test_a_model_file_and_the_backend(torch, encoder, calls, client, agree, tmp_path):
    from kernelgen_client.torch import export

    model = encoder()
    export(model, calls[0], tmp_path / "m.kgm", targets=BEST, client=client)
    session = InferenceSession(tmp_path / "m.kgm", client=client)
    fast = torch.compile(model, backend="kernelgen", options={"client": client}, dynamic=True, fullgraph=True)
    for call in calls:
        (result,) = session.run(None, {name: x.numpy() for name, x in call.items()})
        torch.testing.assert_close(torch.from_numpy(result), agree(fast, model, call), rtol=1e-4, atol=1e-4)
    assert fast(**calls[0])[2].all()  # with gradients, eager PyTorch computes the padding too
    with torch.no_grad():  # another backend gets PyTorch's own code
        assert torch.compile(model, backend="eager", fullgraph=True)(**calls[0])[2].all()
