"""Random nodes of com.microsoft, and ONNX's `Attention` and `RotaryEmbedding`, against ONNX Runtime.

These differences are kept:

- A result of 8 bits may be the neighbouring code, since a value near a half rounds either way.
- `DynamicQuantizeLSTM` keeps its activations in f32, and `MatMulNBits` at `accuracy_level` 4 rounds them in its own
  way. Both are held to ONNX Runtime only as closely as that rounding allows.
- The rows of `GroupQueryAttention`'s padding, and the unused slots after `query_seqlens` or in a sliding cache, are
  unspecified.
- A key that ONNX's `Attention` hides has the score minus infinity, as specified, and not the lowest finite one. So a
  mask of that finite number hides nothing, and NaN in a hidden key has no effect. ONNX's reference code is the judge of
  opset 25 and of short masks, which ONNX Runtime lacks.
- A length in a mask that passes the last key is an error, where ONNX Runtime clamps it.
- `MatMulBnb4` honours `transB=0`, and an attention operator uses a past whose present is not asked for. ONNX Runtime
  reads outside its arrays in both cases.
- Forms that ONNX Runtime has only on GPUs follow their schemas. Packed inputs are compared with the unpacked node here;
  `test_attention.py` has the others.
"""

import numpy as np
import pytest

from support import attention_nodes, fused_nodes
from support.draws import drawn, model_of
from support.graphs import assert_close, by_onnxruntime, by_reference, run_guarded, thorough

GENERATORS = attention_nodes.GENERATORS + fused_nodes.GENERATORS


def compare(generator, seed):
    nodes = drawn(generator, seed)
    model, feeds = model_of(nodes)
    peer, peer_feeds = model_of([node.peer or node for node in nodes])
    oracle = by_reference if nodes[0].opset == 25 else by_onnxruntime
    expected = [oracle(peer, feed) for feed in peer_feeds]
    for node, results, rights in zip(nodes, run_guarded(model, feeds, at_end=seed % 2 == 0), expected, strict=True):
        if node.defined:
            results, rights = node.defined(results), node.defined(rights)
        if node.op.startswith("Q") and rights[0].dtype.kind in "iu":
            assert (results[0].dtype, results[0].shape) == (rights[0].dtype, rights[0].shape)
            np.testing.assert_allclose(results[0].astype(int), rights[0], rtol=0, atol=1)
        else:
            assert_close(results, rights, node.tolerance)


@pytest.mark.parametrize("seed", [0, *map(thorough, range(1, 30))])
@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
def test_a_node_gives_what_onnx_runtime_gives(generator, seed):
    compare(generator, seed)
