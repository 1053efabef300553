"""The steps that call a whole kernel: their configs, their arguments and their packed weights.

The pass `require_layouts` has seen to it that each operand lies as its kernel needs.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from kernelgen.config import parse_step
from kernelgen.config.base import MAX_SIZE
from kernelgen.config.signature import Signature
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.nodes import OwnKernel
from kernelgen.ir.products import Coding, Contraction, Conv, MatMul, Recurrence, TiedRows
from kernelgen.ir.tensors import FLOATS, Tensor
from kernelgen.ir.views import transposed
from kernelgen.planning.epilogues import PlannedEpilogue
from kernelgen.planning.joining import joinable
from kernelgen.planning.steps import Address, Buffer, Pack, RunKernel
from kernelgen.planning.storage import Layout, Storage, buffer_of, bytes_of, dense_strides, item_bytes
from kernelgen.planning.writer import StepWriter
from kernelgen.runtime.instructions import JOINED_ROWS
from kernelgen.schedules.gemm import FEW

_RNN_PARAMETERS = ("weights_ih", "weights_hh", "bias_ih", "bias_hh")


class _Invocation(NamedTuple):
    """What a kernel's config and its argument block are made of."""

    config: dict[str, Any]
    sizes: dict[str, Size]
    arrays: dict[str, Layout]
    weights: dict[str, Layout]  # the arrays that are packed, and then no longer passed
    packed: tuple[Tensor, ...]  # their tensors
    flops: Size


class Layers:
    """Each public method adds the steps for one tensor, and gives its place."""

    def __init__(self, storage: Storage, writer: StepWriter, winograd: bool, has_streams: bool) -> None:
        self._storage = storage
        self._writer = writer
        self._winograd = winograd
        self._has_streams = has_streams
        self._signatures: dict[int, Signature] = {}  # by kernel
        self._packed: dict[Hashable, Buffer] = {}

    def write_product(self, root: Tensor, product: Contraction, epilogue: PlannedEpilogue) -> Tensor:
        assert isinstance(product, Conv | MatMul)
        call = self._convolution(product) if isinstance(product, Conv) else self._matmul(product)
        factors = [layout.address.buffer for layout in (*call.arrays.values(), *call.weights.values())]
        call.config.update(dst=root.dtype, formula=epilogue.formula)
        call.arrays.update({name: Layout(address) for name, address in epilogue.arguments.items()})
        packed = self._pack(call, root.constant)
        place = self._writer.allocate(root, epilogue.sizes, epilogue.order)
        call.arrays["dst"] = Layout(Address(buffer_of(place)))
        step = self._step(call, packed, root, "conv" if isinstance(product, Conv) else "matmul")
        step.nodes = epilogue.nodes
        if self._has_streams and isinstance(product, MatMul) and not root.constant:
            step.joinable = joinable(self._signatures[step.kernel], step.arguments)
        step.traffic = sum(map(bytes_of, (root, *product.operands)))
        step.traffic += sum(address.buffer.size for address in epilogue.arguments.values())
        step.may_overwrite = [buffer for buffer in epilogue.overwritable if buffer not in factors]
        self._writer.add(step)
        return place

    def write_recurrence(self, x: Recurrence) -> Tensor:
        steps, batch, inputs = x.src.shape
        hidden, sizes = x.shape[2], {"steps": steps, "batch": batch}
        config = {"op": "rnn", "cell": x.cell, "reverse": x.reverse, "input": inputs, "hidden": hidden}
        config |= {"sizes": _hints(sizes), **_fixed(sizes), **_precision(x.precision, x.src.dtype)}
        arrays = self._dense({"src": x.src, **dict(zip(("h0", "c0"), x.states, strict=False))})
        weights = self._dense(dict(zip(_RNN_PARAMETERS, x.parameters, strict=True)))
        flops = 2 * steps * batch * (x.parameters[0].count + x.parameters[1].count)
        call = _Invocation(config, sizes, arrays, weights, x.parameters, flops)
        packed = self._pack(call, x.constant)
        place = self._writer.allocate(x)
        for name, row in zip(("dst", "h_n", "c_n")[: 1 + len(x.states)], (0, steps, steps + 1), strict=False):
            arrays[name] = Layout(Address(buffer_of(place), row * batch * hidden * item_bytes(x.dtype)))
        self._writer.add(self._step(call, packed, x, "rnn"))
        return place

    def write_tied_rows(self, x: TiedRows) -> Tensor:
        m, k = x.shape
        fields, matrix = self._matrix(x.weights, x.coding)
        config: dict[str, Any] = {"op": "columns", "m": None, "n": x.weights.shape[1], "k": k}
        config |= _precision(x.precision, x.src_dtype)
        config["src"] = {"dtype": x.src_dtype, **_src_fields(x.coding)}
        config["weights"] = fields | _weights_fields(x.coding) | {"const": True}
        tables = _weights_tables(x.coding)
        weights = self._dense(tables) | {"weights": matrix}
        call = _Invocation(config, {"m": m}, self._dense({"src": x.index}), weights, (x.weights, *tables.values()), 0)
        packed = self._pack(call, x.constant)
        place = self._writer.allocate(x)
        call.arrays["dst"] = Layout(Address(buffer_of(place)))
        step = self._step(call, packed, x, "columns")
        step.traffic = 2 * bytes_of(x)
        self._writer.add(step)
        return place

    def write_call(self, x: OwnKernel) -> Tensor:
        place = self._writer.allocate(x)
        dst = buffer_of(place)
        arguments = [*map(self._storage.address, x.operands), Address(dst), *x.sizes(), 0]
        traffic = sum(map(bytes_of, (x, *x.operands)))
        kernel = self._writer.kernel({"op": x.kernel, **x.settings()})
        self._writer.add(RunKernel(kernel, arguments, dst, x.kernel, [x.node], 0, traffic))
        return place

    def _step(self, call: _Invocation, packed: Address | Size, x: Tensor, kind: str) -> RunKernel:
        kernel = self._writer.kernel(call.config, x.constant)
        arguments = _arguments(self._signatures[kernel], call.arrays, call.sizes, packed)
        traffic = sum(map(bytes_of, (x, *x.operands)))
        return RunKernel(kernel, arguments, call.arrays["dst"].address.buffer, kind, [x.node], call.flops, traffic)

    def _pack(self, call: _Invocation, at_load: bool) -> Address | Size:
        """The address of the packed weights, or 0. Constant ones are packed once for all who want the same format."""
        kernel = self._writer.kernel(call.config, at_load)
        if kernel not in self._signatures:
            self._signatures[kernel] = parse_step(dict(call.config)).signature()
        if not call.packed:
            return 0
        key = call.packed, _format(call.config) or kernel, at_load
        if key in self._packed:
            return Address(self._packed[key])
        constant = all(x.constant for x in call.packed)
        size = algebra.unknown("packed", str(kernel), (0, 2**60), algebra.typical(bytes_of(call.packed[0])), kernel)
        buffer = self._writer.allocate_bytes(size, constant)
        arguments = _arguments(self._signatures[kernel], call.weights, dict.fromkeys(call.sizes, 0), 0)
        self._writer.add(Pack(kernel, arguments, buffer))
        if constant:
            self._packed[key] = buffer
        return Address(buffer)

    def _dense(self, tensors: Mapping[str, Tensor]) -> dict[str, Layout]:
        return {name: Layout(self._storage.address(x)) for name, x in tensors.items()}

    def _matrix(self, x: Tensor, coding: Coding | None = None) -> tuple[dict[str, Any], Layout]:
        """An operand's fields, and its strides as it is stored. Codes with scales always lie along k."""
        layout = self._storage.layout(x)
        is_transposed = bool(coding and coding.group) or not layout or layout.strides[-1] != 1
        if is_transposed:
            x = transposed(x)
            layout = self._storage.layout(x)
        assert layout
        return {
            "dtype": x.dtype,
            "transposed": is_transposed,
            "strided": layout.strides != dense_strides(x.shape),
        }, layout

    def _matmul(self, x: MatMul) -> _Invocation:
        *batch, m, n = x.shape
        sizes = {"m": m, "n": n, "k": x.src.shape[-1]} | ({"batch": batch[0]} if batch else {})
        src_fields, src = self._matrix(x.src)
        weights_fields, matrix = self._matrix(x.weights, x.coding)
        tables = _weights_tables(x.coding)
        const = not batch and all(each.constant for each in (x.weights, *tables.values()))
        config = {"op": "matmul", **_fixed(sizes), "sizes": _hints(sizes), **_precision(x.precision, x.src.dtype)}
        if self._has_streams and const and not x.constant and isinstance(m, int) and 0 < m <= JOINED_ROWS:
            config |= {"m": None, "sizes": {"m": {"typical": m}}}  # so that other streams' rows can join
        config["src"] = src_fields | _src_fields(x.coding)
        config["weights"] = weights_fields | _weights_fields(x.coding) | {"const": const}
        if x.coding.src_gains:
            config["src_gains"] = x.coding.src_gains.dtype
        arrays = self._dense(_src_tables(x.coding)) | {"src": src}
        weights = self._dense(tables) | {"weights": matrix}
        flops = 2 * x.count * sizes["k"]
        if const:
            return _Invocation(config, sizes, arrays, weights, (x.weights, *tables.values()), flops)
        return _Invocation(config, sizes, arrays | weights, {}, (), flops)

    def _convolution(self, x: Conv) -> _Invocation:
        window, kernel = x.window, x.weights.shape[2:]
        sizes = dict(zip("nchw", x.src.shape, strict=True))
        hints = _hints(sizes)
        for axis, name in enumerate("hw"):
            if name in hints:  # the window must fit into the typical image
                reach = (kernel[axis] - 1) * window.dilations[axis] + 1
                least = reach - window.before[axis] - window.after[axis]
                hints[name]["typical"] = algebra.larger(hints[name]["typical"], least)
        is_exact_anyway = not x.src.is_float and (kernel, window.strides, window.groups) == ((3, 3), (1, 1), 1)
        config = {
            "op": "conv2d",
            "shape": list(_fixed(sizes).values()),
            "out_channels": x.shape[1],
            "kernel": kernel,
            "stride": window.strides,
            "dilation": window.dilations,
            "padding": window.before + window.after,
            "groups": window.groups,
            "layout": "nhwc",
            "src": {"dtype": x.src.dtype, **_src_fields(x.coding)},
            "weights": {"dtype": x.weights.dtype, **_weights_fields(x.coding)},
            "algorithm": "auto" if self._winograd and (is_exact_anyway or not x.is_exact) else "direct",
            "sizes": hints,
            **_precision(x.precision, x.src.dtype),
        }
        sizes |= {"out_h": x.shape[2], "out_w": x.shape[3]}
        arrays = self._dense({"src": x.src, **_src_tables(x.coding)})
        packed = {"weights": x.weights, **_weights_tables(x.coding)}
        flops = 2 * x.count * algebra.product(x.weights.shape[1:])
        return _Invocation(config, sizes, arrays, self._dense(packed), tuple(packed.values()), flops)


def _precision(level: str, src_dtype: str) -> dict[str, str]:
    """A product of integers is exact, so its kernel is the same at every level."""
    return {"precision": level} if level != "highest" and src_dtype in FLOATS else {}


def _src_tables(coding: Coding) -> dict[str, Tensor]:
    return {"src_zero_point": coding.src_zero_point} if coding.src_zero_point else {}


def _weights_tables(coding: Coding) -> dict[str, Tensor]:
    tables = {"weights_scale": coding.weights_scale, "weights_zero_point": coding.weights_zero_point}
    tables["src_gains"] = coding.src_gains
    return {name: x for name, x in tables.items() if x}


def _src_fields(coding: Coding) -> dict[str, Any]:
    if coding.quantize:
        return {"quantize": coding.quantize}
    return {"zero_point": "tensor"} if coding.src_zero_point else {}


def _weights_fields(coding: Coding) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if coding.weights_scale:
        fields = {"dtype": coding.code_type, "group": coding.group, "scale": "group"}
        fields["scale_dtype"] = coding.weights_scale.dtype
    if coding.weights_zero_point:
        fields["zero_point"] = ("tensor", "channel", "group")[coding.weights_zero_point.rank]
    return fields


def _format(config: Mapping[str, Any]) -> Hashable:
    """What decides the packed format of a matrix in panels: types, depth and precision. None for other weights."""
    if config["op"] not in ("matmul", "columns") or config["n"] <= FEW:
        return None
    fields = ((side, name, value) for side in ("src", "weights") for name, value in config[side].items())
    types = frozenset(field for field in fields if field[1] not in ("transposed", "strided"))
    return types, config["k"], config.get("precision")


def _fixed(sizes: Mapping[str, Size]) -> dict[str, int | None]:
    return {name: size if isinstance(size, int) else None for name, size in sizes.items()}


def _hints(sizes: Mapping[str, Size]) -> dict[str, Any]:
    free = {name: size for name, size in sizes.items() if not isinstance(size, int)}
    return {name: {"typical": min(max(algebra.typical(size), 1), MAX_SIZE)} for name, size in free.items()}


def _arguments(
    signature: Signature, arrays: Mapping[str, Layout], sizes: Mapping[str, Size], packed: Address | Size
) -> list[Address | Size]:
    """A kernel's argument block. Arrays that are not given are null."""
    block: list[Address | Size] = [*[0] * signature.packed_slot, packed]
    for name, (address, strides) in arrays.items():
        slot = signature.slots[name]
        block[slot : slot + signature[name].slots] = [address, *(strides[:-1] if signature[name].strided else ())]
    for name, slot in signature.sizes.items():
        block[slot] = sizes[name]
    return block
