"""The GPU matmul beside cuBLAS, and the fused layer beside eager PyTorch. Needs a GPU and a PyTorch built for CUDA."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.record import Row, Unavailable
from kernelgen_client import Client

ROUNDS, CALLS = 9, 20
# The type, m, n and k, and whether a bias, GELU and a residual follow.
CASES = [
    ("bf16", 4096, 4096, 4096, False),
    ("f16", 4096, 4096, 4096, False),
    ("f32", 4096, 4096, 4096, False),
    ("s8", 4096, 4096, 4096, False),
    ("bf16", 1, 4096, 4096, False),
    ("bf16", 16, 11008, 4096, False),
    ("bf16", 512, 3072, 768, True),
]


def measure(client: Client) -> Iterator[Row]:
    try:
        import torch
    except ImportError as error:
        raise Unavailable("PyTorch is not installed") from error
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        raise Unavailable("PyTorch finds no GPU of compute capability 8.0 or later")
    torch.backends.cuda.matmul.allow_tf32 = False
    target = "sm_90" if torch.cuda.get_device_capability() >= (9, 0) else "sm_80"
    for case in CASES:
        ours, theirs = _contenders(torch, client, target, *case)
        expected = theirs().float()
        torch.testing.assert_close(ours().float(), expected, rtol=0, atol=0.02 * expected.abs().max().item())
        rounds = [[_microseconds(torch, run) for run in (ours, theirs)] for _ in range(ROUNDS)]
        our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
        dtype, m, n, k, fused = case
        yield {
            "problem": f"{dtype} {m}×{n}×{k}{', bias, GELU, residual' * fused}",
            "GPU": torch.cuda.get_device_name(),
            "kernelgen, µs": our_time,
            "PyTorch, µs": their_time,
            "speedup": their_time / our_time,
        }


def _contenders(
    torch: Any, client: Client, target: str, dtype: str, m: int, n: int, k: int, fused: bool
) -> tuple[Callable[[], Any], Callable[[], Any]]:
    kind = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "s8": torch.int8}[dtype]

    def random(*shape: int) -> Any:
        return (torch.randn(shape, device="cuda") * (20 if dtype == "s8" else 1)).to(kind)

    src, weights, bias, residual = random(m, k), random(n, k), random(n), random(m, n)
    dst = torch.empty(m, n, device="cuda", dtype=torch.int32 if dtype == "s8" else kind)
    config = {"op": "matmul", "m": m, "n": n, "k": k, "src": dtype, "weights": {"dtype": dtype, "transposed": True}}
    config["dst"] = "s32" if dtype == "s8" else dtype
    if not fused:
        ours = client.kernel(config, target).bind(src=src, weights=weights, dst=dst)
        multiply, transposed, out = torch._int_mm if dtype == "s8" else torch.mm, weights.T, torch.empty_like(dst)
        return ours, lambda: multiply(src, transposed, out=out)
    config |= {"bias": dtype, "post_ops": [{"op": "gelu_erf"}, {"op": "add", "arg": "residual", "dtype": dtype}]}
    ours = client.kernel(config, target).bind(src=src, weights=weights, bias=bias, residual=residual, dst=dst)
    functional = torch.nn.functional
    return ours, lambda: functional.gelu(functional.linear(src, weights, bias)) + residual


def _microseconds(torch: Any, run: Callable[[], Any]) -> float:
    """Of one among calls made back to back, so the slower of the host and the device counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(CALLS):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / CALLS
