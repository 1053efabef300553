"""kernelgen beside every installed peer, on one suite."""

from collections.abc import Callable, Iterator, Mapping

from benchmarks import peers
from benchmarks.problem import Problem
from benchmarks.record import OURS, WRONG, Row
from benchmarks.suites import SUITES, Case
from benchmarks.timing import in_turns
from kernelgen_client import Client, get_num_threads


def measure(client: Client, suite: str) -> Iterator[Row]:
    """A row holds each contender's microseconds."""
    installed = peers.installed()
    for case in SUITES[suite].cases:
        runs, wrong = contenders(client, case, installed)
        times = in_turns(runs, settle=get_num_threads() > 1)
        yield {"case": case.name} | {name: 1e6 * time for name, time in times.items()} | dict.fromkeys(wrong, WRONG)


def contenders(
    client: Client, case: Case, rivals: Mapping[str, peers.Peer]
) -> tuple[dict[str, Callable[[], object]], list[str]]:
    """The calls that give the right result, and the names of the peers that give a wrong one."""
    problem = Problem(case)
    runs: dict[str, Callable[[], object]] = {OURS: problem.bind(client.kernel(case.config))}
    wrong = []
    for name, prepare in rivals.items():
        if contender := prepare(problem, get_num_threads()):
            if problem.accepts(contender):
                runs[name] = contender.run
            else:
                wrong.append(name)
    return runs, wrong
