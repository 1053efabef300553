"""Random graphs against ONNX's reference evaluator. See support/random_graphs.py."""

from support.graphs import assert_close, run_guarded, session
from support.kernels import threads
from support.machines import DISTINCT, HOST
from support.random_graphs import random_graph

TARGETS = [name for name in DISTINCT if name in HOST]
USUAL, ALL = 24, 600


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(ALL if metafunc.config.getoption("all") else USUAL))


def test_a_random_graph(seed):
    """Once with every buffer between guard pages, and once as planned on more threads: the bits are the same."""
    (model, all_feeds, expected), target = random_graph(seed), TARGETS[seed % len(TARGETS)]
    with threads(1):
        guarded = run_guarded(model, all_feeds, at_end=seed % 4 > 0, target=target)
    planned = session(model, target=target)
    for feeds, results, right in zip(all_feeds, guarded, expected, strict=True):
        assert_close(results, right, 1e-4)
        with threads(3):
            assert [x.tobytes() for x in planned.run(None, feeds)] == [x.tobytes() for x in results]
