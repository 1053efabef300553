"""Bias, post-ops and dst's quantisation, as steps."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelgen.config import Binary, Operand, PostOp, Sum
from kernelgen.reference.bounds import RoundedStep
from kernelgen.reference.eltwise import BINARY, function, tolerance
from kernelgen.reference.formats import Array

Reader = Callable[[str, str], Array]  # an argument by name and granularity, shaped to broadcast against the output


def steps(read: Reader, bias: str | None, post_ops: Sequence[PostOp], dst: Operand) -> list[RoundedStep]:
    chain = [RoundedStep.adding(read("bias", "channel"), roundings=32)] if bias else []  # it may start the accumulator
    chain += [_post_op(read, post_op) for post_op in post_ops]
    if dst.scale:
        chain.append(_binary("div", read("dst_scale", dst.scale)))
    if dst.zero_point:
        chain.append(RoundedStep.adding(read("dst_zero_point", dst.zero_point)))
    return chain


def _post_op(read: Reader, post_op: PostOp) -> RoundedStep:
    if isinstance(post_op, Sum):
        return RoundedStep.adding(float(np.float32(post_op.scale)) * (read("dst", "full") - post_op.zero_point))
    if isinstance(post_op, Binary):
        return _binary(post_op.op, read(post_op.arg, post_op.broadcast))
    return RoundedStep(function(post_op), *tolerance(post_op))


def _binary(op: str, other: Array) -> RoundedStep:
    return RoundedStep(lambda x: BINARY[op](x, other))
