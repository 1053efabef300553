"""kernelgen beside every installed peer, on one suite."""

from collections.abc import Iterator, Mapping

from benchmarks import peers
from benchmarks.problem import Contender, Problem
from benchmarks.record import OURS, WRONG, Row
from benchmarks.suites import SUITES
from kernelgen_client import Client, get_num_threads
from kernelgen_client.timing import in_turns


def measure(client: Client, suite: str) -> Iterator[Row]:
    """A row holds each contender's microseconds."""
    for case in SUITES[suite].cases:
        problem = Problem(case)
        ours = problem.bind(client.kernel(case.config))
        right, wrong = qualify(problem, peers.installed())
        runs = {OURS: ours} | {name: contender.run for name, contender in right.items()}
        times = in_turns(runs, settle=get_num_threads() > 1)
        yield {"case": case.name} | {name: 1e6 * time for name, time in times.items()} | dict.fromkeys(wrong, WRONG)


def qualify(problem: Problem, rivals: Mapping[str, peers.Peer]) -> tuple[dict[str, Contender], list[str]]:
    """Return the peers that give the right result, and the names of those that give a wrong one."""
    able = {name: contender for name, prepare in rivals.items() if (contender := prepare(problem, get_num_threads()))}
    right = {name: contender for name, contender in able.items() if problem.accepts(contender)}
    return right, [name for name in able if name not in right]
