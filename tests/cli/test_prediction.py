"""The prediction for many threads, from scripted times."""

from kernelgen_service.cli import prediction
from kernelgen_service.cli.rehearsal import TimedCall, TimedPhase


def test_a_phase_takes_its_slowest_share_and_a_barrier(monkeypatch):
    """Every other call is interrupted in its first share."""
    delays = iter([0, 0, 50, 50] * 3)

    class Scripted:
        def __init__(self, program, feeds):
            pass

        def call(self, threads):
            phases = [TimedPhase(5, [10]), TimedPhase(1, [4])]
            if threads > 1:
                phases = [TimedPhase(5, [6 + next(delays), 2, 2, 2]), TimedPhase(1, [4])]
            return TimedCall({7: phases}, outside=1)

    monkeypatch.setattr(prediction, "Rehearsal", Scripted)
    predicted = prediction.predict(None, {}, 4, barrier=0.25, seconds=0)
    (step,) = predicted["steps"]
    assert (predicted["one_thread_seconds"], predicted["seconds"]) == (15, 1 + 6 + 2 * 0.25 + 4)
    assert (step["step"], step["phases"], step["tasks"], step["threads"]) == (7, 2, 5, 4)
    assert step["lost_seconds"] == {"few_threads": 3, "uneven_shares": 3, "repeated_work": 0.5, "barriers": 0.5}
    assert sum(step["lost_seconds"].values()) == step["seconds"] - step["one_thread_seconds"] / 4
