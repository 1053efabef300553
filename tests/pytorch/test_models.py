"""How an optimised model behaves: other inputs, code that cannot be traced, mistakes, and threads."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelgen_client import ArgumentError, Client, ConfigError, ServiceError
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
    assert "block.0: linear + gelu" in str(report) and "other.0: linear + gelu" in str(report)
    assert "Model.forward in (model): it is not one graph: Data-dependent branching" in str(report)


def test_an_untraceable_call_leaves_the_others_their_graph(torch, nn, module, optimized, graphs, agree):
    def forward(self, x, check=False):
        return -self.block(x) if check and x.sum() > 0 else self.block(x)

    model, x = module(forward, block=block(nn)), torch.ones(3, 8)
    fast, report = optimized(model, x, (x, True))
    count = len(graphs)
    for call in (x, x[:1], (x, True)):
        agree(fast, model, call)
    assert len(graphs) == count and [entry.op for entry in report.left] == ["Model.forward"]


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
    assert ("layer", "linear", (), None) in report(fast).replaced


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
        pickle.dumps(fast)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.ones(3, 9))
    torch.testing.assert_close(fast(x[:1]), model(x[:1]))
    assert not report(fast).left


def test_sizes_keywords_and_threads_need_no_other_graph(torch, nn, module, optimized, graphs, agree):
    model = module(lambda self, x, y: self.block(x) + y, block=block(nn))
    calls = [{"x": torch.randn(*shape, 8), "y": torch.randn(20)} for shape in [(1, 3), (4, 4), (2, 1), (0, 2)]]
    fast, _ = optimized(model, *calls, dict(reversed(calls[0].items())))
    torch.set_num_threads((threads := torch.get_num_threads()) + 1)
    try:
        agree(fast, model, calls[1])
    finally:
        torch.set_num_threads(threads)
    assert len(graphs) == 1


@pytest.mark.thorough
def test_calls_beyond_the_last_graph_still_run(torch, nn, module, optimized, graphs):
    model = module(lambda self, x, name: self.block(x) * len(name), block=block(nn))
    _, report = optimized(model, *((torch.ones(3, 8), "x" * length) for length in range(15)))
    assert "its calls need over 12 graphs" in str(report) and len(graphs) == 12 + 1  # the last is the block's


def test_what_cannot_be_translated_runs_between_parts(torch, nn, module, optimized):
    model = module(lambda self, x: self.last(self.block(x).sort().values), block=block(nn), last=nn.Linear(20, 3))
    _, report = optimized(model, torch.randn(3, 8), torch.randn(5, 8))
    assert [entry.layer for entry in report.replaced] == ["block.0", "last"]
    assert report.left == [("", "sort", (), "there is no kernel for it")]


def test_the_copy_follows_its_own_weights_alone(torch, nn, optimized, agree, graphs):
    from kernelgen_client.torch import offload

    model, other, x = nn.Linear(128, 64), nn.Linear(128, 64), torch.randn(3, 128)
    before, (fast, _) = copy.deepcopy(model), optimized(model, x)
    for change in (
        lambda each: each.load_state_dict(nn.Linear(128, 64).state_dict()),
        lambda each: each.weight.data.neg_(),
    ):
        change(fast)
        other.load_state_dict(fast.state_dict())
        agree(fast, other, x)
        agree(model, before, x, 0)
    model.weight.data.zero_()
    storage, runners = weakref.ref(fast.weight.untyped_storage()), list(fast.forward.settings.runners.values())
    offload(fast)
    gc.collect()
    agree(fast, other, x)
    assert storage() is None and list(fast.forward.settings.runners.values()) == runners
    assert torch.equal(fast.weight, other.weight)
    fast.load_state_dict(before.state_dict())
    agree(fast, before, x)
    assert len(graphs) == 1


def test_changes_to_the_modules_are_seen_after_calls_that_skipped_their_guards(torch, nn, optimized, agree, graphs):
    model, x, square = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1)), torch.randn(3, 8), torch.randn(8, 8)
    fast, _ = optimized(model, x, x)
    (watch,) = fast.forward._graphs.watches
    assert watch.holds(lambda: False)
    for change, count in [
        (lambda each: setattr(each[1], "unused", 1), 1),
        (lambda each: setattr(each[1], "negative_slope", 0.5), 2),
        (lambda each: setattr(each[0].weight, "data", each[0].weight.data.T), 3),
        (lambda each: setattr(each[0], "weight", nn.Parameter(square.clone())), 3),
        (lambda each: setattr(each[1], "__class__", nn.Identity), 4),
        (lambda each: each.append(nn.Tanh()), 5),
    ]:
        change(fast), change(model)
        agree(fast, model, x), agree(fast, model, x)
        assert len(graphs) == count


def test_graphs_share_packed_weights_which_go_with_the_model(torch, nn, optimized):
    fast, _ = optimized(nn.Sequential(nn.Linear(512, 512, bias=False)), torch.randn(3, 512), torch.randn(2, 3, 512))
    ((first,), (second,)) = (runner._packed for runner in fast.forward.settings.runners.values())
    assert first is second
    packed = weakref.ref(first)
    del fast, first, second
    gc.collect()
    assert packed() is None


def test_the_copy_can_be_copied_and_pickled(torch, nn, client, agree, monkeypatch):
    from kernelgen_client.torch import optimize, report

    monkeypatch.setenv("KERNELGEN_CACHE_DIR", client.cache_dir)
    model, x = block(nn), torch.randn(3, 8)
    fast = optimize(model, x)
    twins = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    fast[0].weight.data.zero_()
    for twin in twins:
        agree(twin, model, x)
        assert report(twin).replaced == [("0", "linear", ("gelu",), None)]


def test_without_a_service_a_new_graph_runs_in_pytorch(torch, nn, client, agree, tmp_path):
    from kernelgen_client.torch import optimize, report

    model, x = block(nn), torch.randn(3, 8)
    optimize(model, x, client=client)
    fast = optimize(model, x[:1].clone(), client=Client(cache_dir=client.cache_dir, offline=True))
    agree(fast, model, torch.randn(40, 8))
    assert not report(fast).left
    with pytest.warns(UserWarning, match="leaves a part of the model to PyTorch"):
        agree(fast, model, torch.randn(2, 2, 2, 2, 8))
    assert "linear in 0: it cannot be built: offline" in str(report(fast))
    with pytest.raises(ServiceError, match="offline"):
        optimize(nn.Linear(8, 17), x, client=Client(cache_dir=tmp_path, offline=True))


def test_the_backend_serves_layers_that_share_a_graph_and_gives_gradients(torch, nn, client, agree):
    from kernelgen_client.torch import Report

    def call(layer, x):
        return layer(x)

    report, x = Report(), torch.randn(3, 8)
    fast = torch.compile(call, backend="kernelgen", options={"client": client, "report": report}, fullgraph=True)
    for layer in [block(nn), block(nn)] * 2:
        agree(fast, call, (layer, x))
    assert report.replaced == [("0", "linear", ("gelu",), None)]
    for _ in range(5):  # by the end, the weights are inputs
        gradients = [torch.autograd.grad(each(layer, x).sum(), layer[0].weight)[0] for each in (fast, call)]
        torch.testing.assert_close(*gradients)
        layer[0].weight.data -= gradients[0] * 0.1
    with pytest.raises(RuntimeError, match="got 'weight'"):
        torch.compile(lambda x: x + 1, backend="kernelgen", options={"weight": "s8"})(x)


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
