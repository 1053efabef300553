"""How an optimised model behaves: other inputs, code that cannot be traced, mistakes, and threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelgen_client import ArgumentError, ConfigError
from support.services import python


def block(nn):
    return nn.Sequential(nn.Linear(8, 20), nn.GELU())


def test_a_call_that_takes_another_branch_gets_another_graph(torch, nn, module, optimized):
    def forward(self, x, gain=None):
        y = self.block(x) if x.shape[0] < 6 else -self.block(x)
        return {"y": y if gain is None else y * gain, "rows": x.shape[0], "nothing": None}

    calls = [torch.randn(rows, 8) for rows in (4, 5, 9, 1)]
    _, report = optimized(module(forward, block=block(nn)), *calls, (calls[0], 2), (calls[0], 3))
    assert "Model.forward" not in str(report)


def test_arguments_that_were_one_tensor_may_later_be_two(torch, nn, module, optimized):
    x, y = torch.randn(2, 3, 8)
    optimized(module(lambda self, a, b: self.block(a) - b.sum(), block=block(nn)), (x, x), (x, y))


def test_the_children_of_untraceable_code_are_replaced(torch, nn, module, optimized):
    model = module(lambda self, x: self.block(x) if x.sum() > 0 else self.other(x), block=block(nn), other=block(nn))
    _, report = optimized(model, torch.ones(3, 8), -torch.ones(3, 8))
    assert [(entry.layer, entry.fused) for entry in report.replaced] == [("block.0", ("gelu",)), ("other.0", ("gelu",))]
    assert "Model.forward in (model): torch.export failed" in str(report)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_inside_a_model_still_runs(torch, nn, optimized):
    _, report = optimized(nn.Sequential(torch.jit.script(block(nn)), nn.Linear(20, 3)), torch.randn(3, 8))
    assert [entry.layer for entry in report.replaced] == ["1"] and "TorchScript in 0" in str(report)


@pytest.mark.parametrize("kind", ["argument", "list", "buffer", "attribute", "hook"])
def test_side_effects_happen_at_every_call(torch, nn, module, client, kind):
    from kernelgen_client.torch import optimize, report

    def forward(self, x, counter, log):
        if kind == "argument":
            counter.add_(1)
        elif kind == "list":
            log.append(x)
        elif kind == "buffer":
            self.buffer.add_(1)
        elif kind == "attribute":
            self.attribute = self.attribute + 1
        return self.layer(x)

    model = module(forward, layer=nn.Linear(8, 20), buffer=nn.Buffer(torch.zeros(())), attribute=torch.zeros(()))
    arguments = _, counter, log = torch.ones(3, 8), torch.zeros(()), []
    if kind == "hook":
        model.layer.register_forward_hook(lambda *_: log.append(None))
    fast = optimize(model, arguments, client=client)
    fast(*arguments)
    assert counter + len(log) + fast.buffer + fast.attribute == 2
    assert [entry.layer for entry in report(fast).replaced] == ["layer"]


def test_the_original_keeps_training_and_results_are_not_reused(torch, nn, client):
    from kernelgen_client.torch import optimize

    model, x = nn.Sequential(block(nn), nn.BatchNorm1d(20), nn.Dropout()), torch.randn(6, 8, requires_grad=True)
    fast = optimize(model, x, client=client)
    assert model.training and model[1].num_batches_tracked == 0 and not fast.training
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fast, [x * scale for scale in range(12)]))
    for scale, result in enumerate(results):
        torch.testing.assert_close(result, model.eval()(x * scale).detach())
    with torch.inference_mode():
        torch.testing.assert_close(fast(x[:1].clone()), model(x[:1]))
    model(x).sum().backward()
    assert model[0][0].weight.grad.any()


def test_mistakes_are_named_and_leave_the_model_usable(torch, nn, client):
    from kernelgen_client.torch import optimize, report

    model, x = block(nn), torch.ones(3, 8)
    with pytest.raises(ArgumentError, match=r"model: expected a torch\.nn\.Module, got function"):
        optimize(lambda x: x, x, client=client)
    with pytest.raises(ConfigError, match="'int3'"):
        optimize(model, x, weights="int3", client=client)
    with pytest.raises(ConfigError, match="'groups'"):
        optimize(model, x, weights={"groups": 32}, client=client)
    with pytest.raises(ArgumentError, match="one that optimize returned"):
        report(model)
    fast = optimize(model, x, client=client)
    with pytest.raises(ArgumentError, match="already optimised"):
        optimize(fast, x, client=client)
    with pytest.raises(TypeError, match="keep the original"):
        copy.deepcopy(fast)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.ones(3, 9))
    torch.testing.assert_close(fast(x[:1]), model(x[:1]))
    assert not report(fast).left


THREADS = """
import os, sys, torch
from kernelgen_client import Client, set_num_threads
from kernelgen_client.torch import optimize

def threads():
    return set(os.listdir("/proc/self/task"))

model, x = torch.nn.LSTM(64, 256), torch.randn(9, 16, 64)
set_num_threads(1)
fast = optimize(model, x, client=Client(cache_dir=sys.argv[1]))
alone = fast(x)[0]
set_num_threads(3)
torch.set_num_threads(4)
before = threads()
assert (fast(x)[0].numpy() == alone.numpy()).all()
team = threads()
torch.randn(1 << 20).sin()
fast(x)
print(len(team - before) >= 3, threads() == team, flush=True)
if not os.fork():
    os._exit(int((fast(x)[0].numpy() != alone.numpy()).any()))
print(os.wait()[1])
"""


def test_kernels_share_pytorchs_threads_and_survive_a_fork(client):
    assert python(THREADS, client.cache_dir, OMP_NUM_THREADS=1, PYTHONWARNINGS="ignore").split() == [
        "True",
        "True",
        "0",
    ]
