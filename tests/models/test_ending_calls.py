"""Ctrl-C and `terminate` end a call between its steps, and leave the session usable."""

import signal
import threading

import numpy as np
import pytest

from kernelgen_client.errors import TerminatedError
from kernelgen_client.models import frames
from kernelgen_client.onnx import RunOptions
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


class TerminatedAtAPause:
    """RunOptions whose flag is set once the call has begun."""

    reads = 0

    @property
    def terminate(self):
        self.reads += 1
        return self.reads > 1


def test_terminate_ends_a_call_on_any_thread(own):
    def callback(*arguments):
        received.extend(arguments)
        done.set()

    with pytest.raises(TerminatedError):
        own.run(None, LONG, TerminatedAtAPause())
    received, done = [], threading.Event()
    own.run_async(None, LONG, callback, "mine", TerminatedAtAPause())
    assert done.wait(60) and received[:2] == [[], "mine"] and "terminate" in received[2]
    assert_usable(own)


def test_no_call_starts_while_terminate_is_set(own):
    options, binding = RunOptions(), own.io_binding()
    binding.bind_cpu_input("x", SHORT["x"])
    binding.bind_output(own.get_outputs()[0].name)
    calls = [
        lambda: own.run(None, SHORT, options),
        lambda: own.run_with_ort_values(None, SHORT, options),
        lambda: own.run_with_iobinding(binding, options),
    ]
    for call in calls:
        options.terminate = True
        with pytest.raises(TerminatedError):
            call()
        options.terminate = False
        call()
