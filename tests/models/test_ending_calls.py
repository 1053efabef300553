"""Ctrl-C and `terminate` end a call between its steps, and leave the session usable."""

import signal

import numpy as np
import pytest

from kernelgen_client.models import frames
from support.graphs import Net, assert_close, floats, session, slices_of

WEIGHTS = floats(256, 256) / 16
LONG, SHORT = {"x": np.ones((20_000, 256), "f")}, {"x": floats(3, 256)}
LAYERS = 60


@pytest.fixture(scope="module")
def own():
    """A model with no loop. It takes `LONG` in slices, for far longer than any test waits."""
    net = Net()
    x = net.input("x", ["n", 256])
    weights = net.constant(WEIGHTS)
    for _ in range(LAYERS):
        x = net.Relu(net.MatMul(x, weights))
    with slices_of(256 * 64):
        return session(net.model(x))


def assert_usable(own):
    expected = SHORT["x"]
    for _ in range(LAYERS):
        expected = np.maximum(expected @ WEIGHTS, 0)
    assert_close(own.run(None, SHORT), [expected])


def test_ctrl_c_ends_a_call_before_its_last_step(own):
    def interrupt(_, frame):
        callers.append(frame.f_locals.get("status"))
        raise KeyboardInterrupt

    callers = []
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.06)
        with pytest.raises(KeyboardInterrupt):
            own.run(None, LONG)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert callers == [frames.WalkStatus.PAUSED]
    assert_usable(own)
