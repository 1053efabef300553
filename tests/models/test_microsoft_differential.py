"""Random nodes of com.microsoft, and ONNX's `Attention` and `RotaryEmbedding`, against ONNX Runtime.

docs/operators.md lists the differences that are kept, each with its reason.
"""

import numpy as np
import pytest

from kernelgen.graph.operators import declaring, microsoft
from support import attention_nodes, fused_nodes
from support.draws import Draw, drawn, model_of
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
            # A value near a half rounds either way.
            assert (results[0].dtype, results[0].shape) == (rights[0].dtype, rights[0].shape)
            np.testing.assert_allclose(results[0].astype(int), rights[0], rtol=0, atol=1)
            assert np.sum(results[0] != rights[0]) <= 2 + rights[0].size / 4
        else:
            assert_close(results, rights, node.tolerance)


@pytest.mark.parametrize("seed", [0, *map(thorough, range(1, 30))])
@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
def test_a_node_gives_what_onnx_runtime_gives(generator, seed):
    compare(generator, seed)


FORMS = {
    "head_sink": (attention_nodes.group_query_attention, lambda node: node.inputs[11] is not None),
    "packed": (attention_nodes.multi_head_attention, lambda node: node.inputs[0].ndim == 5),
    "g_idx": (fused_nodes.n_bits, lambda node: node.inputs[4] is not None),
    "Selu": (fused_nodes.fused_gemm, lambda node: node.attributes["activation"] == "Selu"),
    "HardSwish": (fused_nodes.fused_conv, lambda node: node.attributes["activation"] == "HardSwish"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_rarer_form(form):
    generator, is_wanted = FORMS[form]
    compare(generator, next(seed for seed in range(200) if is_wanted(generator(Draw(seed, 0)))))


def test_the_draws_reach_every_attribute_and_input():
    """Apart from those that ONNX Runtime has only on GPUs."""
    names = {op: [x.name for x in declaring.fields(schema.inputs)] for op, schema in microsoft.SCHEMAS.items()}
    missing = {
        (op, field.name)
        for op, schema in microsoft.SCHEMAS.items()
        for field in declaring.fields(f"{schema.inputs} {schema.attributes}")
    }
    for node in (generator(Draw(seed, 0)) for generator in GENERATORS for seed in range(60)):
        if node.domain or node.op in microsoft.IN_ONNX_DOMAIN:
            given = [*zip(names[node.op], node.inputs, strict=False), *node.attributes.items()]
            missing -= {(node.op, name) for name, value in given if value is not None}
    assert {name for _, name in missing} == {
        *("do_rotary", "rotary_embedding_dim", "past_present_share_buffer", "past_sequence_length"),
        *("q_norm_weight", "k_norm_weight", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
    }
    assert {op for op, _ in missing} == {"Attention", "QAttention", "GroupQueryAttention"}
