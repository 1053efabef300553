"""An optimised model follows a write to its weights through any alias, and keeps them private."""

import copy
import os
import time

import numpy as np
import pytest


def through_numpy(torch, layer):
    return layer.weight.detach().numpy()


def through_state_dict(torch, layer):
    return layer.state_dict()["weight"].numpy()[1:]


def through_dlpack(torch, layer):
    return np.from_dlpack(layer.weight.data)


def through_dlpack_of_the_parameter_itself(torch, layer):
    return torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight))


def through_data(torch, layer):
    return layer.weight.data


def through_a_slice_of_the_storage(torch, layer):
    return torch.empty(0).set_(layer.weight.untyped_storage()[:]).view(layer.weight.shape)


def from_numpy(torch, layer):
    array = layer.weight.detach().numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    return array


def shared(torch, layer):
    return layer.weight.share_memory_().data


def offloaded(torch, layer):
    from kernelgen_client.torch import offload

    offload(layer)
    assert not layer.weight.untyped_storage().resizable()
    return layer.weight.data


def bias(torch, layer):
    """Its last element lies in no whole cache line."""
    return layer.bias.detach().numpy()[None]


WAYS = [
    through_numpy, through_state_dict, through_dlpack, through_dlpack_of_the_parameter_itself, through_data,
    through_a_slice_of_the_storage, from_numpy, shared, offloaded, bias,
]  # fmt: skip


@pytest.fixture
def checksums(monkeypatch):
    """The size of each weight that a call has read."""
    from kernelgen_client.torch import changes

    sizes, checksum = [], changes._checksum
    monkeypatch.setattr(changes, "_checksum", lambda span, *more: sizes.append(len(span)) or checksum(span, *more))
    return sizes


def assert_follows(torch, fast, layer, x):
    """Twice, so that no weight changes at three calls in a row. The comparison asks for no address to write to."""
    for _ in range(2):
        result = fast(x)
        weight, bias = (torch.tensor(each.tolist()) for each in (layer.weight, layer.bias))
        torch.testing.assert_close(result, x @ weight.T + bias, rtol=1e-4, atol=1e-4)


def test_a_write_through_an_alias_from_before_the_last_call(torch, nn, optimized, checksums):
    fast, _ = optimized(nn.Linear(128, 67), x := torch.randn(3, 128))
    for way in WAYS:
        fast.weight.data = fast.weight.detach().clone()
        alias = way(torch, fast)
        for _ in range(2):
            assert_follows(torch, fast, fast, x)
            alias[-1, -1] += 1
        assert_follows(torch, fast, fast, x)
        alias[0, 0] += 1
        del alias  # before any call has seen its last write
        assert_follows(torch, fast, fast, x)
    checksums.clear()
    held = fast.state_dict()
    assert_follows(torch, fast, fast, x)
    assert held and not checksums


def test_an_offloaded_model_is_not_read_even_after_new_weights(torch, nn, optimized, checksums):
    from kernelgen_client.torch import offload

    fast, _ = optimized(nn.Linear(128, 67), x := torch.randn(3, 128))
    for _ in range(2):
        offload(fast)
        checksums.clear()
        assert_follows(torch, fast, fast, x)
        assert not checksums
        fast.load_state_dict(nn.Linear(128, 67).state_dict())
        assert_follows(torch, fast, fast, x)


def test_the_backend_follows_mapped_weights_and_an_array_from_before_it_compiled(
    torch, nn, client, tmp_path, checksums
):
    layer, x = nn.Linear(128, 67), torch.randn(3, 128)
    torch.save({"weight": layer.weight.detach().T.contiguous().T}, tmp_path / "weights.pt")
    layer.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), strict=False, assign=True)
    array = layer.bias.detach().numpy()
    fast = torch.compile(copy.copy(layer), backend="kernelgen", options={"client": client})
    with torch.no_grad():
        assert_follows(torch, fast, layer, x)
        assert set(checksums) == {array.nbytes}
        for alias in (array, layer.weight.data, layer.weight.data):
            alias[-1] += 1
            assert_follows(torch, fast, layer, x)


def test_a_checkpoint_that_changes_under_its_mapping(torch, nn, optimized, tmp_path, checksums):
    fast, _ = optimized(nn.Linear(128, 67), x := torch.randn(3, 128))
    torch.save(nn.Linear(128, 67).state_dict(), path := tmp_path / "weights.pt")
    fast.load_state_dict(torch.load(path, mmap=True), assign=True)
    for pause in (0.03, 0):  # so that the file's times are no longer recent, and then so that they are
        time.sleep(pause)
        assert_follows(torch, fast, fast, x)
        torch.save(nn.Linear(128, 67).state_dict(), path)
    time.sleep(0.03)
    assert_follows(torch, fast, fast, x)
    checksums.clear()
    assert_follows(torch, fast, fast, x)
    assert not checksums

    words = np.memmap(path, np.float32, "r+", shape=path.stat().st_size // 4)
    for _ in range(3):  # only the first of these writes changes the file's times
        words[words.size // 2] += 1
        time.sleep(0.03)
        assert_follows(torch, fast, fast, x)
    del words

    os.link(path, other := tmp_path / "other.pt")
    path.unlink()
    assert_follows(torch, fast, fast, x)
    torch.save(nn.Linear(128, 67).state_dict(), other)
    assert_follows(torch, fast, fast, x)


def test_no_parameter_buffer_or_input_goes_to_the_service(torch, nn, module, optimized, client, monkeypatch):
    def forward(self, x):
        return self.norm(self.layer(x * self.gain + self.plain) * self.buffer[self.places]) + torch.tensor([marker, 1])

    marker, heard, graph = 7654321.0, [], client.graph
    monkeypatch.setattr(client, "graph", lambda config: heard.append(config) or graph(config))
    tensors = {
        "gain": nn.Parameter(torch.tensor(marker)),
        "plain": torch.full((2,), marker),
        "buffer": nn.Buffer(torch.full((3,), marker)),
        "places": nn.Buffer(torch.tensor([0, 2])),
    }
    model = module(forward, layer=nn.Linear(2, 2), norm=nn.BatchNorm1d(2), **tensors)
    for tensor in (*model.layer.parameters(), model.norm.running_mean):
        tensor.data.fill_(marker)
    optimized(model, torch.full((3, 2), marker))
    assert "MatMul" in str(heard) and "7654321" not in str(heard)
