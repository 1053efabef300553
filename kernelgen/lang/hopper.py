"""The instructions of `sm_90a`: barriers in shared memory, bulk tensor copies, clusters and `wgmma`, as inline PTX.

Places in shared memory are offsets, as in `gpu.py`.
"""

from collections.abc import Sequence

from kernelgen.hardware.dtypes import F32, S32, S64, U16, DType
from kernelgen.lang.function import Function, Var
from kernelgen.lang.gpu import shared_address
from kernelgen.lang.value import Value

WARPGROUP = 128  # threads that issue a `wgmma` together
BARRIER_BYTES = 8
SWIZZLED_BYTES = 128  # of a line, within which the copy engine permutes 16-byte chunks and `wgmma` expects it

_CONSTRAINTS = {F32: "f", S32: "r", U16: "h"}  # anything else has 64 bits


def _instruction(f: Function, text: str, *operands: Value) -> None:
    constraints = [_CONSTRAINTS.get(operand.dtype, "l") for operand in operands]
    f.asm(text, ",".join([*constraints, "~{memory}"]), (), *operands)


def _updating(text: str, sums: Sequence[Var], *operands: Value) -> None:
    """Write an instruction whose first operands are these variables, which it reads and writes."""
    old = [total.value for total in sums]
    results = [f"={_CONSTRAINTS[x.dtype]}" for x in old]
    inputs = [_CONSTRAINTS.get(operand.dtype, "l") for operand in operands]
    constraints = ",".join([*results, *inputs, *map(str, range(len(old))), "~{memory}"])
    new = old[0].f.asm(text, constraints, [x.dtype for x in old], *operands, *old)
    for total, value in zip(sums, new, strict=True):
        total.value = value


def limit_registers(f: Function, count: int, *, grow: bool) -> None:
    """Set the registers of each thread in this warpgroup. Growing waits until other warpgroups have given some up."""
    _instruction(f, f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};")


def await_earlier_kernels(f: Function) -> None:
    """A kernel that starts early calls this before it touches global memory. The next one may then start in turn."""
    _instruction(f, "griddepcontrol.wait;")
    _instruction(f, "griddepcontrol.launch_dependents;")


# Barriers in shared memory. A phase ends when its arrivals and its expected bytes are all there.


def init_barrier(barrier: Value, arrivals: int) -> None:
    f = barrier.f
    _instruction(f, "mbarrier.init.shared::cta.b64 [$0], $1;", shared_address(barrier), f.const(arrivals, S32))


def publish_barriers(f: Function) -> None:
    """Make initialised barriers visible to the cluster and the copy engine, from the next synchronisation on."""
    _instruction(f, "fence.mbarrier_init.release.cluster;")


def arrive(barrier: Value) -> None:
    _instruction(barrier.f, "mbarrier.arrive.shared::cta.b64 _, [$0];", shared_address(barrier))


def arrive_in(block: Value, barrier: Value) -> None:
    """Arrive at the barrier of one of the cluster's blocks."""
    f = barrier.f
    (address,) = f.asm("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [S32], shared_address(barrier), block)
    _instruction(f, "mbarrier.arrive.shared::cluster.b64 _, [$0];", address)


def arrive_expecting(barrier: Value, size: int) -> None:
    """Arrive, and make the phase also wait for copies of so many bytes."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    _instruction(barrier.f, text, shared_address(barrier), barrier.f.const(size, S32))


def await_phase(barrier: Value, parity: Value) -> None:
    """Wait until the latest phase that has ended has this parity. A new barrier counts as having ended an odd one."""
    text = "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra AGAIN; }"
    _instruction(barrier.f, text, shared_address(barrier), parity)


def cluster_barrier(f: Function) -> None:
    _instruction(f, "barrier.cluster.arrive;")
    _instruction(f, "barrier.cluster.wait;")


# The copy engine


def prefetch_map(tensor_map: Value) -> None:
    _instruction(tensor_map.f, "prefetch.tensormap [$0];", tensor_map)


def copy_box(offset: Value, tensor_map: Value, corner: Sequence[Value], barrier: Value, blocks: int = 1) -> None:
    """Start copying a box of a tensor, with zeros beyond its edges. `corner` has three indices, the innermost first.

    The box goes to that offset in each of the cluster's `blocks`, or else in this one, and counts at their barrier.
    """
    operands = [shared_address(offset), tensor_map, *corner, shared_address(barrier)]
    name = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if blocks == 1:
        _instruction(offset.f, f"{name} [$0], [$1, {{$2, $3, $4}}], [$5];", *operands)
    else:
        mask = offset.f.const(2**blocks - 1, U16)
        _instruction(offset.f, f"{name}.multicast::cluster [$0], [$1, {{$2, $3, $4}}], [$5], $6;", *operands, mask)


# A warpgroup's products


def describe_matrix(offset: Value, box_bytes: int) -> Value:
    """The descriptor of a matrix in swizzled lines. If those run across k, the next 64 elements are `box_bytes` on."""
    swizzled = 1 << 62
    eight_lines = 8 * SWIZZLED_BYTES
    fields = swizzled | ((eight_lines // 16) << 32) | ((box_bytes // 16) << 16)
    return ((shared_address(offset) & 0x3FFFF) >> 4).to(S64) | fields


def begin_products(sums: Sequence[Var]) -> None:
    _updating("wgmma.fence.sync.aligned;", sums)


def multiply_async(
    sums: Sequence[Var], types: tuple[DType, DType], matrices: tuple[Value, Value], along_k: tuple[bool, bool]
) -> None:
    """Start adding the product of 64 rows and `2 * len(sums)` columns, over 32 bytes of k.

    Lane 4g + t of warp w holds, in sum 4j + 2h + i, row 16w + 8h + g and column 8j + 2t + i.
    """
    count = len(sums)
    a, b = types
    shape = f"m64n{2 * count}k{32 // a.bytes}"
    registers = ", ".join(f"${i}" for i in range(count))
    operands = f"{{{registers}}}, ${count}, ${count + 1}, 1"
    if a.is_float:
        transposes = ", ".join("0" if each else "1" for each in along_k)
        text = f"{shape}.f32.{a.name}.{b.name} {operands}, 1, 1, {transposes};"
    else:
        text = f"{shape}.s32.{a.name}.{b.name} {operands};"
    _updating(f"wgmma.mma_async.sync.aligned.{text}", sums, *matrices)


def commit_products(f: Function) -> None:
    _instruction(f, "wgmma.commit_group.sync.aligned;")


def await_products(sums: Sequence[Var], pending: int) -> None:
    """Wait for all of this warp's groups but the latest `pending`."""
    _updating(f"wgmma.wait_group.sync.aligned {pending};", sums)
