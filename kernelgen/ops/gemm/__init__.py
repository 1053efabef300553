"""Matmul and brgemm.

`operands` says where the arguments lie, `panels` and `packing` how weights are kept, `staging` how src is prepared,
and `block` multiplies them. `blocked`, `dots` and `batch_reduce` are the loops round that.
"""

from kernelgen.config import Matmul
from kernelgen.ops.gemm.batch_reduce import BatchReduce
from kernelgen.ops.gemm.blocked import Blocked
from kernelgen.ops.gemm.dots import Dots
from kernelgen.schedules.gemm import GemmSchedule
from kernelgen.targets import Target

__all__ = ["BatchReduce", "matmul"]


def matmul(config: Matmul, target: Target, schedule: GemmSchedule) -> Blocked | Dots:
    return (Dots if schedule.method == "dots" else Blocked)(config, target, schedule)
