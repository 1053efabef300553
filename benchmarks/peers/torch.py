"""Eager PyTorch."""

from functools import partial

import torch

from benchmarks.peers import operands
from benchmarks.problem import Contender, Problem
from kernelgen.config import Matmul, Shuffle
from kernelgen.reference.formats import from_layout, to_layout

VERSION = str(torch.__version__)


def prepare(problem: Problem, threads: int) -> Contender | None:
    torch.set_num_threads(threads)
    config = problem.config
    arguments = problem.arguments
    if isinstance(config, Matmul) and operands.is_plain_f32(config):
        src, weights, dst = map(
            torch.from_numpy, (arguments["src"], operands.weights(problem, config), problem.output())
        )
        if config.bias:
            return Contender(
                partial(torch.addmm, torch.from_numpy(arguments["bias"]), src, weights, out=dst), dst.numpy
            )
        return Contender(partial(torch.matmul, src, weights, out=dst), dst.numpy)
    if isinstance(config, Shuffle) and config.layout in ("nchw", "nhwc") and config.dtype == "f32":
        src = torch.from_numpy(from_layout(arguments["src"], config.layout, config.channels))
        shuffle = partial(torch.channel_shuffle, src, config.groups)
        return Contender(shuffle, lambda: to_layout(shuffle().numpy(), config.layout))
    return None
