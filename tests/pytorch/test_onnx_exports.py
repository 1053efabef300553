"""What PyTorch's own two exporters write for layers whose ranks or lengths follow the call."""

import numpy as np
import pytest

from support import needs
from support.graphs import assert_close, floats, session, thorough

FORWARDS = {
    "squeeze": lambda torch, x, repeats: torch.nn.functional.adaptive_avg_pool1d(x, 1).squeeze(),
    "squeeze(0)": lambda torch, x, repeats: x.mean(2).squeeze(0).softmax(-1),
    "nonzero": lambda torch, x, repeats: (repeats > 1).nonzero().squeeze(),
    "repeat_interleave": lambda torch, x, repeats: x.repeat_interleave(repeats, dim=2),
    "tensor_split": lambda torch, x, repeats: torch.tensor_split(x, 2, 2)[1],
    "interpolate": lambda torch, x, repeats: torch.nn.functional.interpolate(x.repeat(1, 1, 10), scale_factor=0.7),
    "embedding_bag": lambda torch, x, repeats: torch.nn.functional.embedding_bag(
        repeats, x[0], torch.arange(0, repeats.shape[0], 2)
    ),
    "batch_norm": lambda torch, x, repeats: torch.nn.functional.batch_norm(x, None, None, training=True),
}
CALLS = (2, [2, 0, 1, 3, 2]), (1, [1, 2, 0]), (3, [3, 3])
# TorchScript exports that batch norm only for fixed sizes. Dynamo's squeeze(0) holds only for a batch of 1, and its
# tensor_split only for an odd length.
EXPORTS = [(name, False) for name in FORWARDS]
EXPORTS += [thorough(name, True) for name in FORWARDS if name not in ("squeeze(0)", "tensor_split")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_an_export_gives_what_its_module_does(name, dynamo, torch, module, tmp_path):
    layer, path = module(lambda self, x, repeats: FORWARDS[name](torch, x, repeats)).eval(), tmp_path / "m.onnx"
    calls = [{"x": floats(batch, 4, len(repeats)), "repeats": np.array(repeats)} for batch, repeats in CALLS]
    if dynamo:
        needs.module("onnxscript")
        free = torch.export.Dim.AUTO
        options = {"dynamic_shapes": ({0: free, 2: free}, {0: free})}
    elif name == "batch_norm":
        options, calls = {}, calls[:1]
    else:
        options = {"dynamic_axes": {"x": {0: "batch", 2: "length"}, "repeats": {0: "length"}}}
    example = tuple(map(torch.from_numpy, calls[0].values()))
    torch.onnx.export(layer, example, path, input_names=list(calls[0]), dynamo=dynamo, **options)
    own = session(path)
    for feeds in calls:
        expected = layer(*map(torch.from_numpy, feeds.values())).numpy()
        assert_close(own.run(None, {x.name: feeds[x.name] for x in own.get_inputs()}), [expected])
