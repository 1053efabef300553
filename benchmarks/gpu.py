"""The GPU matmul beside cuBLAS, and the fused layer beside eager PyTorch. Needs a GPU and a PyTorch built for CUDA."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks.record import Row, Unavailable
from kernelgen_client import Client
from kernelgen_client.timing import take_turns, time_limit

ROUNDS = 7
CALLS = 20
Run = Callable[[], Any]


class Case(NamedTuple):
    dtype: str
    m: int
    n: int
    k: int
    fused: bool = False  # a bias, GELU and a residual follow


CASES = [
    Case("bf16", 4096, 4096, 4096),
    Case("f16", 4096, 4096, 4096),
    Case("s8", 4096, 4096, 4096),
    Case("f32", 4096, 4096, 4096),
    Case("bf16", 8192, 768, 3072),
    Case("bf16", 1024, 1024, 1024),
    Case("bf16", 128, 4096, 4096),
    Case("bf16", 16, 11008, 4096),
    Case("bf16", 1, 4096, 4096),
    Case("bf16", 512, 3072, 768, fused=True),
    Case("bf16", 8192, 3072, 768, fused=True),
]


def measure(client: Client) -> Iterator[Row]:
    try:
        import torch
    except ImportError as error:
        raise Unavailable("PyTorch is not installed") from error
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        raise Unavailable("PyTorch finds no GPU of compute capability 8.0 or later")
    torch.backends.cuda.matmul.allow_tf32 = False
    capability = torch.cuda.get_device_capability()
    target = "sm_80"
    if capability >= (9, 0):
        target = "sm_90a" if capability == (9, 0) else "sm_90"
    for case in CASES:
        ours, theirs = _contenders(torch, client, target, case)
        expected = theirs().float()
        torch.testing.assert_close(ours().float(), expected, rtol=0, atol=0.02 * expected.abs().max().item())
        loops = [_loop(ours), _loop(theirs)]
        our_call, their_call = _microseconds(torch, loops)
        our_kernel, their_kernel = _microseconds(torch, [_captured(torch, loop) for loop in loops])
        yield {
            "problem": f"{case.dtype} {case.m}×{case.n}×{case.k}{', bias, GELU, residual' if case.fused else ''}",
            "GPU": f"{torch.cuda.get_device_name()}, {target}",
            "kernelgen, µs": our_kernel,
            "PyTorch, µs": their_kernel,
            "× in a graph": their_kernel / our_kernel,
            "× from Python": their_call / our_call,
        }


def _contenders(torch: Any, client: Client, target: str, case: Case) -> tuple[Run, Run]:
    """Each is a linear layer that takes its input and returns a new tensor."""
    dtype, m, n, k, fused = case
    kind = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "s8": torch.int8}[dtype]

    def random(*shape: int) -> Any:
        return (torch.randn(shape, device="cuda") * (20 if dtype == "s8" else 1)).to(kind)

    src, weights, bias, residual = random(m, k), random(n, k), random(n), random(m, n)
    config = {"op": "matmul", "m": m, "n": n, "k": k, "src": dtype, "weights": {"dtype": dtype, "transposed": True}}
    config["dst"] = "s32" if dtype == "s8" else dtype
    if not fused:
        layer = client.kernel(config, target).bind(weights=weights)
        multiply = torch._int_mm if dtype == "s8" else torch.mm
        transposed = weights.T
        return lambda: layer(src), lambda: multiply(src, transposed)
    config |= {"bias": dtype, "post_ops": [{"op": "gelu_erf"}, {"op": "add", "arg": "residual", "dtype": dtype}]}
    layer = client.kernel(config, target).bind(weights=weights, bias=bias)
    gelu = torch.nn.functional.gelu
    linear = torch.nn.functional.linear
    return lambda: layer(src, residual=residual), lambda: gelu(linear(src, weights, bias)) + residual


def _loop(run: Run) -> Run:
    def loop() -> None:
        for _ in range(CALLS):
            run()

    return loop


def _captured(torch: Any, loop: Run) -> Run:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loop()
    replay: Run = graph.replay
    return replay


def _microseconds(torch: Any, loops: Sequence[Run]) -> list[float]:
    """Return the median time of a call in each loop. They take turns, and the slower of host and device counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def turn(loop: Run) -> float:
        loop()  # keeps the device busy until the timed calls arrive
        start.record()
        loop()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / CALLS

    times = take_turns([partial(turn, loop) for loop in loops], time_limit(0), ROUNDS)
    return [statistics.median(own) for own in times]
