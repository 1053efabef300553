"""Attention operators at their edges: free head sizes, stale cache slots, lengths out of range and long inputs."""

import numpy as np
import pytest

from support.graphs import MICROSOFT, Net, session


@pytest.mark.parametrize("op", ["MultiHeadAttention", "GroupQueryAttention"])
def test_a_free_head_size_scales_by_its_real_value(op):
    net = Net()
    x = net.input("x", [1, "length", "width"])
    if op == "MultiHeadAttention":
        y = net.node(op, x, x, x, domain=MICROSOFT, num_heads=1)
    else:
        lengths = np.int32([1]), np.int32(2)
        y = net.node(op, x, x, x, None, None, *lengths, domain=MICROSOFT, num_heads=1, kv_num_heads=1)
    own = session(net.model(y))
    for width in (2, 8):
        (result,) = own.run(None, {"x": np.eye(2, width, dtype=np.float32)[None]})
        assert result[0, 1, 1] == pytest.approx(1 / (1 + np.exp(-(width**-0.5))))
