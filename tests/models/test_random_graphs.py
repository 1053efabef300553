"""Random graphs against ONNX's reference evaluator. See support/random_graphs.py and random_texts.py."""

import pytest

from support.graphs import assert_close, run_guarded, session, slices_of, thorough
from support.kernels import threads
from support.machines import DISTINCT, HOST
from support.random_graphs import random_graph
from support.random_texts import random_text_graph

TARGETS = [name for name in DISTINCT if name in HOST]


def seeds(usual, most):
    return pytest.mark.parametrize("seed", [*range(usual), *map(thorough, range(usual, most))])


def check_twice(seed, model, all_feeds, expected):
    """Once in small slices between guard pages, and once whole on more threads: the bits are the same."""
    target = TARGETS[seed % len(TARGETS)]
    with threads(1), slices_of(10 ** (seed % 3 + 1)):
        guarded = run_guarded(model, all_feeds, at_end=seed % 4 > 0, target=target)
    planned = session(model, target=target)
    for feeds, results, right in zip(all_feeds, guarded, expected, strict=True):
        assert_close(results, right, 1e-4)
        with threads(3):
            assert [x.tobytes() for x in planned.run(None, feeds)] == [x.tobytes() for x in results]
            assert_close(planned.run([model.graph.output[0].name], feeds), right[:1], 1e-4)


@seeds(24, 600)
def test_a_random_graph(seed):
    check_twice(seed, *random_graph(seed))


@seeds(2, 200)
def test_a_random_graph_over_padded_texts(seed):
    check_twice(seed, *random_text_graph(seed))
