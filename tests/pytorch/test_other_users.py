"""Importing and using kernelgen leaves PyTorch as it was for the rest of the process."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.machines import BEST
from support.services import python

SNAPSHOT = """
import torch._dynamo
from torch._subclasses import fake_impls
from torch.fx.experimental import _config

def snapshot():
    aten, forward = torch.ops.aten, torch.nn.TransformerEncoder.forward
    return (
        fake_impls.op_implementations_dict[aten.convolution.default],
        dict(aten.matmul.default.py_kernels),
        dict(aten.scaled_dot_product_attention.default.py_kernels),
        forward,
        dict(vars(forward)),
        list(torch._dynamo.callback_handler.end_callbacks),
        torch._dynamo.config.specialize_float,
        torch._dynamo.config.suppress_errors,
        _config.backed_size_oblivious,
    )
"""


@pytest.fixture
def snapshot():
    exec(SNAPSHOT, names := {})
    return names["snapshot"]


@pytest.mark.thorough
def test_importing_patches_nothing():
    code = f"{SNAPSHOT}\nbefore = snapshot()\nimport kernelgen_client.torch.exporting\nprint(snapshot() == before)"
    assert python(code).split() == ["True"]


def test_nothing_of_ours_stays_in_pytorch_after_a_trace_or_during_a_call(torch, nn, client, snapshot):
    from kernelgen_client.torch import optimize

    before, seen = snapshot(), []
    model = nn.Sequential(nn.Linear(8, 20))
    model[0].register_forward_hook(lambda *_: seen.append(snapshot()))
    fast = optimize(model, torch.ones(3, 8), client=client)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.ones(3, 9))
    assert seen == [before] and snapshot() == before
    convolve, products, attention, _, attributes, *_ = before
    modules = {getattr(x, "__module__", "") for x in (convolve, *products.values(), *attention.values())}
    assert not attributes and not any("kernelgen" in name for name in modules)


def guards_of_a_convolution(torch):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    x, weight = torch.ones(2, 3, 7, 9), torch.ones(4, 3, 3, 3)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        torch.conv2d(mode.from_tensor(x), mode.from_tensor(weight, static_shapes=True))
    return [str(guard.expr) for guard in mode.shape_env.guards]


def test_another_thread_traces_as_usual_while_we_do(torch):
    from kernelgen_client.torch.patches import our_trace

    usual = guards_of_a_convolution(torch)
    with our_trace(), ThreadPoolExecutor(1) as pool:
        assert len(guards_of_a_convolution(torch)) < len(usual)
        assert pool.submit(guards_of_a_convolution, torch).result() == usual
    assert guards_of_a_convolution(torch) == usual


def test_an_untested_version_keeps_its_tables_and_gives_the_same_results(torch, nn, optimized, snapshot, monkeypatch):
    from kernelgen_client.torch import patches

    monkeypatch.setattr(patches, "TESTED_VERSIONS", ("1.0",))
    before = snapshot()
    with pytest.warns(UserWarning, match=r"tested with PyTorch 1\.0"):
        with patches.our_trace():
            assert snapshot() == before
        optimized(nn.Conv2d(3, 4, 1), torch.randn(2, 3, 5, 5), torch.randn(17, 3, 6, 4))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_backend_and_export_leave_the_encoder_as_it_was(torch, nn, client, agree, snapshot, tmp_path):
    from kernelgen_client.torch import export

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    call = {"src": torch.randn(2, 3, 16), "src_key_padding_mask": torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()}
    before = snapshot()
    fast = torch.compile(model, backend="kernelgen", options={"client": client}, fullgraph=True)
    agree(fast, model, call)
    assert snapshot() == before
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(fast, model, call)
    export(model, call, tmp_path / "m.kgm", targets=BEST, client=client)
    assert snapshot() == before
