"""Code on which tracing and rewriting are known to go wrong. Eager PyTorch is the judge."""

import copy
import math
import threading

import pytest


@pytest.fixture
def identity(torch, nn):
    def make(size=2):
        layer = nn.Linear(size, size, bias=False)
        layer.weight.data = torch.eye(size)
        return layer

    return make


@pytest.fixture
def optimize(client):
    from kernelgen_client.torch import optimize

    return lambda model, example: optimize(model, example, client=client)


def test_an_op_that_returns_its_input_and_then_one_in_place(torch, nn, module, identity, optimize):
    same = [
        lambda h: nn.functional.dropout(h, training=False),
        lambda h: h.contiguous().float().to("cpu"),
        lambda h: h.reshape(-1).flatten().detach(),
        lambda h: nn.functional.dropout2d(h[None, None, None], training=False).view_as(h),
    ]

    def forward(self, x, argument):
        same[0](argument).relu_()
        return [alias(h := self.fc(x)).relu_() + h for alias in same]

    x, argument = torch.tensor([[-5.0, 3]] * 2)
    fast = optimize(module(forward, fc=identity()), (x, argument.clone()))
    assert [y.tolist() for y in fast(x, argument)] == [[0, 6]] * len(same)
    assert argument.tolist() == [0, 3]


def test_results_alias_each_other_and_the_arguments(torch, module, identity, optimize):
    def forward(self, x):
        h = self.fc(x)
        return h, h[1:], h.clone(), x[:1]

    x = torch.tensor([1.0, 2])
    whole, part, other, view = optimize(module(forward, fc=identity()), x)(x)
    part.zero_(), view.zero_()
    assert (whole.tolist(), other.tolist(), x.tolist()) == ([1, 0], [1, 2], [0, 2])


@pytest.mark.parametrize("kind", ["assigned", "in place", "activation", "argument", "parameter", "growing"])
def test_weights_that_forward_sets(torch, nn, module, identity, optimize, kind):
    def forward(self, x, given):
        if kind == "assigned":
            self.fc.weight.data = self.fc.weight.clamp(max=0.5)
        elif kind == "in place":
            self.fc.weight.data.clamp_(max=0.5)
        elif kind == "growing":
            self.fc.weight.data = self.fc.weight + given
        elif kind == "argument":
            self.fc.weight.data = given
        elif kind == "parameter":
            self.fc.weight = nn.Parameter(given)
        h = self.fc(x)
        if kind == "activation":
            h.data = h.data * 0.5
        return h + 0

    model, x = module(forward, fc=identity()), torch.tensor([2.0, 4])
    judge, fast = copy.deepcopy(model), optimize(model, (x, torch.eye(2) / 2))
    if kind != "growing":
        assert fast(x, torch.eye(2) / 2).tolist() == [1, 2]
    judge(x, torch.eye(2) / 2)
    for scale in range(6):
        assert fast(x, torch.eye(2) * scale).tolist() == judge(x, torch.eye(2) * scale).tolist()
    assert model.fc.weight.tolist() == [[1, 0], [0, 1]]


def test_autocast_and_a_region_without_it(torch, module, identity, optimize):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            exact = self.fc(x)
        return exact, self.fc(x)

    x = torch.tensor([[513.0, 2049]])
    with torch.autocast("cpu", torch.bfloat16):
        fast = optimize(module(forward, fc=identity()), x)
    for dtype, rounded in ((torch.bfloat16, [512, 2048]), (torch.float16, [513, 2048]), (torch.float32, [513, 2049])):
        with torch.autocast("cpu", None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32):
            exact, y = fast(x)
        assert (exact.tolist(), y.tolist(), y.dtype) == ([[513, 2049]], [rounded], dtype)


def test_layouts_are_those_of_eager_pytorch(torch, nn, module, optimized):
    @torch.library.custom_op("tests::first_in_memory", mutates_args=())
    def first_in_memory(x: torch.Tensor) -> torch.Tensor:
        return x.view(-1)[:5].clone()

    first_in_memory.register_fake(lambda x: x.new_empty(5))

    def forward(self, x):
        h = self.convs(x)
        flat = h.contiguous().view(len(h), -1)
        return h, h.chunk(2, 1)[1], flat, first_in_memory(h.contiguous()) + 1, h.as_strided((3,), (2,)), h.mT.relu()

    model, x = module(forward, convs=nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))), torch.randn(2, 3, 5, 6)
    fast, report = optimized(model, x, x.contiguous(memory_format=torch.channels_last))
    assert fast(x)[1].view(2, -1).shape == (2, 60)
    assert "first_in_memory in (model): there is no kernel for it" in str(report)


def test_the_original_is_not_touched(torch, nn, optimize):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.fc, self.modes, self.table = nn.BatchNorm1d(2), nn.Linear(2, 2), [], {}
            self.steps, self.bound, self.closure = [self.norm, threading.Lock()], self.normed, lambda x: self.norm(x)

        def normed(self, x):
            return self.norm(x)

        def train(self, mode=True):
            self.modes.append(mode)
            return super().train(mode)

        def forward(self, x):
            if "shift" not in self.table:
                self.table["shift"] = self.fc.bias * 2
            return self.closure(self.bound(self.steps[0](self.fc(x)))) + self.table["shift"]

    model, x = Model(), torch.randn(4, 2)
    fast = optimize(model, x)
    assert (model.table, model.modes, fast.modes) == ({}, [], [False])
    assert model.norm.training and model.norm.num_batches_tracked == 0
    assert type(fast.table["shift"]) is torch.Tensor
    torch.testing.assert_close(fast(x), model.eval()(x))


def test_hooks_run_whenever_they_are_added_or_removed(torch, nn, identity, optimize):
    class Recorder(list):
        def hook(self, layer, args, result):
            self.append(result.tolist())

    model, x, seen = nn.Sequential(identity(), nn.ReLU()), torch.tensor([-1.0, 2]), Recorder()
    model.register_forward_hook(seen.hook)
    fast = optimize(model, x)
    assert seen == [[0, 2]]
    hooks = {
        lambda: fast[0].register_forward_hook(lambda layer, args, y: -y): [1, 0],
        lambda: fast[1].register_forward_pre_hook(lambda layer, args: args[0] + 2): [1, 4],
        lambda: nn.modules.module.register_module_forward_hook(lambda layer, args, y: y * 2): [0, 16],
        lambda: nn.modules.module.register_module_forward_pre_hook(lambda layer, args: args[0] + 1): [2, 5],
    }
    for register, expected in hooks.items():
        with register():
            assert fast(x).tolist() == expected == seen[-1]
        assert fast(x).tolist() == [0, 2]
    fast[1] = nn.ReLU()
    fast[1].register_forward_hook(lambda layer, args, y: y + 1)
    assert fast(x).tolist() == [1, 3] and model(x).tolist() == [0, 2]


@pytest.mark.parametrize("after", ["sqrt", "equal", "outside", "zero bias"])
def test_exact_zeros_of_a_convolution_stay_exact(torch, nn, module, optimize, after):
    def forward(self, x):
        y = self.conv(x * x)
        return y.sqrt() if after == "sqrt" else y == 0 if after == "equal" else y.relu() * 2

    conv, x = nn.Conv2d(64, 64, 3, padding=1, bias=after == "zero bias"), torch.randn(1, 64, 24, 24) * 100
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    nn.init.ones_(conv.weight)
    x[:, :, 5:14, 7:18] = 0
    model = module(forward, conv=conv)
    y, holes = optimize(model, x)(x), torch.zeros(1, 64, 24, 24, dtype=torch.bool)
    holes[:, :, 6:13, 8:17] = True
    assert torch.equal(y if after == "equal" else y == 0, holes) and not y.isnan().any()


def test_the_sign_of_a_zero_argument_or_attribute_counts(torch, module, identity, optimize):
    model = module(lambda self, x, a: 1 / (self.fc(x) * a * self.b[0]), fc=identity(), b=(0.0,))
    fast = optimize(model, (x := torch.ones(2), 0.0))
    assert [fast(x, a)[0].item() for a in (0.0, -0.0, 0.0)] == [math.inf, -math.inf, math.inf]
    fast.b = (-0.0,)
    assert fast(x, 0.0)[0] == -math.inf


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_a_size_of_one_is_squeezed_and_broadcast(torch, module, identity, optimized, batches):
    model = module(lambda self, x: self.fc(x).squeeze(0), fc=identity())
    optimized(model, *(torch.randn(batch, 2) for batch in batches))
    model = module(lambda self, x, y: self.fc(x) + y, fc=identity())
    optimized(model, *((torch.randn(a, 2), torch.randn(b, 2)) for a in batches for b in batches))


def test_a_wrong_index_raises_pytorchs_error(torch, nn, optimized):
    fast, _ = optimized(nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 2)), torch.tensor([0, 4]))
    for index in (5, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.tensor([0, index]))


def test_integer_sums_wrap_and_a_power_of_a_half_is_a_root(torch, module, optimized):
    def forward(self, x, counts):
        return x**0.5, x**-0.5, counts.sum(dtype=torch.int32), counts.prod(dtype=torch.int32)

    arguments = torch.tensor([-math.inf, -0.0, 4]), torch.tensor([2_000_000_000] * 3, dtype=torch.int32)
    assert not optimized(module(forward), arguments)[1].left
