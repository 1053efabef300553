"""Products, convolutions and recurrent layers as steps: their configs, their arguments and their packed weights."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from kernelgen.config import parse_step
from kernelgen.config.base import MAX_SIZE
from kernelgen.graph.planning.epilogues import Epilogue
from kernelgen.graph.planning.groups import CHANNELS_LAST
from kernelgen.graph.planning.steps import Address, Buffer, Pack, Run
from kernelgen.graph.planning.storage import Layout, Storage, dense_strides, item_bytes
from kernelgen.graph.products import Coding, Fields
from kernelgen.graph.tensors import Tensor, fingerprint
from kernelgen.graph.views import permute, reshape_unchecked
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.schedules.gemm import FEW

_RNN_INPUTS = ("src", "weights_ih", "weights_hh", "bias_ih", "bias_hh", "h0", "c0")


class Call(NamedTuple):
    """What a product's config and its argument block are made of."""

    config: dict[str, Any]
    arrays: dict[str, Layout]
    sizes: dict[str, Size]
    flops: Size
    weights: tuple[Tensor, ...] = ()  # those that are packed, with their scales and zero points


def fixed(size: Size) -> int | None:
    return size if isinstance(size, int) else None


def hints(sizes: Mapping[str, Size]) -> dict[str, Any]:
    free = {name: size for name, size in sizes.items() if not isinstance(size, int)}
    return {name: {"typical": min(max(algebra.typical(size), 1), MAX_SIZE)} for name, size in free.items()}


def block_of(
    config: Mapping[str, Any], arrays: Mapping[str, Layout], sizes: Mapping[str, Size]
) -> list[Address | Size]:
    """By the kernel's signature. Arguments that are not given are null, and so are the packed weights."""
    signature = parse_step(dict(config)).signature()
    block: list[Address | Size] = [0] * (signature.packed_slot + 1)
    for name, (address, strides) in arrays.items():
        slot = signature.slots[name]
        block[slot : slot + signature[name].slots] = [address, *(strides[:-1] if signature[name].strided else ())]
    for name, slot in signature.sizes.items():
        block[slot] = sizes[name]
    return block


class Products:
    def __init__(
        self, storage: Storage, dense: Callable[[Tensor], Address], winograd: Callable[[Tensor], bool]
    ) -> None:
        """`dense` gives the address of a tensor, which it copies if need be."""
        self._storage, self._dense, self._winograd = storage, dense, winograd
        self._packed: dict[Hashable, Buffer] = {}

    def emit(self, root: Tensor, product: Tensor, epilogue: Epilogue) -> None:
        storage, call = self._storage, self._convolution(product) if product.op == "conv" else self._matmul(product)
        config = call.config | {"dst": root.dtype} | epilogue.fields
        kernel = storage.kernel(config, root.constant)
        arrays = call.arrays | {k: Layout(x, ()) for k, x in epilogue.arguments.items()}
        packed = self._pack(call.weights, config, arrays, call.sizes, root.constant) if call.weights else 0
        storage.views[root] = view = storage.allocate(root, epilogue.sizes, epilogue.order)
        dst = view.base.data
        block = [*block_of(config, arrays | {"dst": Layout(Address(dst), ())}, call.sizes)[:-1], packed]
        traffic = dst.size + sum(x.count * item_bytes(x.dtype) for x in product.operands)
        traffic += sum(address.buffer.size for address in epilogue.arguments.values())
        factors = [layout.address.buffer for layout in call.arrays.values()]
        overwritable = [buffer for buffer in epilogue.overwritable if buffer not in factors]
        storage.add(Run(kernel, block, dst, product.op, epilogue.nodes, call.flops, traffic, overwritable), dst)

    def recur(self, x: Tensor) -> None:
        storage, (cell, reverse), (steps, batch, inputs) = self._storage, x.data, x.operands[0].shape
        sizes, hidden = {"steps": steps, "batch": batch}, x.shape[2]
        config = {
            "op": "rnn",
            "cell": cell,
            "reverse": reverse,
            "input": inputs,
            "hidden": hidden,
            "sizes": hints(sizes),
        }
        kernel = storage.kernel(config := config | {name: fixed(size) for name, size in sizes.items()}, x.constant)
        arrays = {name: Layout(self._dense(each), ()) for name, each in zip(_RNN_INPUTS, x.operands, strict=False)}
        packed = self._pack(x.operands[1:5], config, arrays, sizes, x.constant)
        storage.views[x] = view = storage.allocate(x)
        dst = view.base.data
        for name, row in list({"dst": 0, "h_n": steps, "c_n": steps + 1}.items())[: len(x.operands) - 4]:
            arrays[name] = Layout(Address(dst, 4 * row * batch * hidden), ())
        flops = 2 * steps * batch * (x.operands[1].count + x.operands[2].count)
        block, traffic = block_of(config, arrays, sizes), 4 * sum(each.count for each in (x, *x.operands))
        storage.add(Run(kernel, [*block[:-1], packed], dst, "rnn", [x.node], flops, traffic), dst)

    def look_up(self, x: Tensor) -> None:
        storage, (coding, dtype), (m, k) = self._storage, x.data, x.shape
        arrays, weights = self._coding(x, coding)
        fields, arrays["weights"] = self._matrix(x.operands[1], coding.weights)
        config: dict[str, Any] = {"op": "columns", "m": None, "n": x.operands[1].shape[1], "k": k}
        config |= {"src": {"dtype": dtype, **dict(coding.src)}, "weights": fields | {"const": True}}
        packed = self._pack(weights, config, arrays, {"m": m}, x.constant)
        arrays["src"] = Layout(self._dense(x.operands[0]), ())
        storage.views[x] = view = storage.allocate(x)
        dst = view.base.data
        block = [*block_of(config, arrays | {"dst": Layout(Address(dst), ())}, {"m": m})[:-1], packed]
        storage.add(Run(storage.kernel(config, x.constant), block, dst, "columns", [x.node], 0, 2 * dst.size), dst)

    def _pack(
        self,
        weights: tuple[Tensor, ...],
        config: dict[str, Any],
        arrays: dict[str, Layout],
        sizes: Iterable[str],
        at_load: bool,
    ) -> Address:
        """Takes the weights out of `arrays`. Matrices' formats follow from their types, so all users share a copy."""
        storage, kernel = self._storage, self._storage.kernel(config, at_load)
        constant = all(x.constant for x in weights)
        own = {name: arrays.pop(name) for name in list(arrays) if name.startswith(("weights", "bias_"))}
        form: Hashable = kernel
        if config["op"] in ("matmul", "columns") and config["n"] > FEW:
            stored = {*config["weights"].items(), *((f"src {name}", x) for name, x in config["src"].items())}
            form = frozenset(x for x in stored if not x[0].endswith(("transposed", "strided"))), config["k"]
        if not constant or (key := (fingerprint(*weights), form, at_load)) not in self._packed:
            usual = algebra.typical(weights[0].count) * item_bytes(weights[0].dtype)
            buffer = storage.buffer(algebra.unknown("packed", str(kernel), (0, 2**60), usual, kernel), constant)
            storage.add(Pack(kernel, block_of(config, own, dict.fromkeys(sizes, 0)), buffer), buffer)
            if not constant:
                return Address(buffer)
            self._packed[key] = buffer
        return Address(self._packed[key])

    def _matrix(self, x: Tensor, fields: Fields) -> tuple[dict[str, Any], Layout]:
        """An operand's fields, and its strides as it is stored."""
        views = {False: x, True: permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])}
        sides = [True] if ("transposed", True) in fields else [False, True]
        for transposed in sides:
            if (layout := self._storage.layout(views[transposed])) and layout.strides[-1] == 1:
                strided = layout.strides != dense_strides(views[transposed].shape)
                return {"dtype": x.dtype, "transposed": transposed, "strided": strided, **dict(fields)}, layout
        return {"dtype": x.dtype, **dict(fields)}, Layout(self._dense(views[sides[0]]), ())

    def _coding(self, x: Tensor, coding: Coding) -> tuple[dict[str, Layout], tuple[Tensor, ...]]:
        """The zero points and scales; and the weights with those that belong to them."""
        named = dict(zip(coding.arguments, x.operands[2:], strict=True))
        own = (tensor for name, tensor in named.items() if name.startswith("weights"))
        return {name: Layout(self._dense(tensor), ()) for name, tensor in named.items()}, (x.operands[1], *own)

    def _matmul(self, x: Tensor) -> Call:
        (a, b, *_), (arrays, packed) = x.operands, self._coding(x, x.data)
        k, n, batch = a.shape[-1], b.shape[-1], () if b.rank == 2 else (algebra.product(b.shape[:-2]),)
        m = a.shape[-2] if batch else algebra.product(a.shape[:-1])
        src, arrays["src"] = self._matrix(reshape_unchecked(a, (*batch, m, k)), x.data.src)
        weights, arrays["weights"] = self._matrix(reshape_unchecked(b, (*batch, *b.shape[-2:])), x.data.weights)
        const = all(each.constant for each in packed) and not batch
        sizes = {"m": m, "n": n, "k": k, **dict(zip(["batch"], batch, strict=False))}
        config = {"op": "matmul", **{name: fixed(size) for name, size in sizes.items()}, "sizes": hints(sizes)}
        config |= {"src": src, "weights": weights | {"const": const}}
        return Call(config, arrays, sizes, 2 * x.count * k, packed if const else ())

    def _convolution(self, x: Tensor) -> Call:
        (image, weights, *_), window = x.operands, x.data
        sizes, (arrays, packed) = dict(zip("nchw", image.shape, strict=True)), self._coding(x, window.coding)
        config = {
            "op": "conv2d", "shape": list(map(fixed, image.shape)), "out_channels": x.shape[1],
            "kernel": weights.shape[2:], "stride": window.strides, "dilation": window.dilations,
            "padding": window.before + window.after, "groups": window.groups, "layout": "nhwc",
            "src": {"dtype": image.dtype, **dict(window.coding.src)},
            "weights": {"dtype": weights.dtype, **dict(window.coding.weights)},
            "algorithm": "auto" if self._winograd(x) else "direct", "sizes": hints(sizes),
        }  # fmt: skip
        for name, taps, step, *margins in zip(
            "hw", weights.shape[2:], window.dilations, window.before, window.after, strict=True
        ):
            if hint := config["sizes"].get(name):
                hint["typical"] = max(hint["typical"], (taps - 1) * step + 1 - sum(margins))
        src = self._dense(permute(image, CHANNELS_LAST))
        arrays |= {"src": Layout(src, ()), "weights": Layout(self._dense(weights), ())}
        flops = 2 * x.count * algebra.product(weights.shape[1:])
        return Call(config, arrays, sizes | {"out_h": x.shape[2], "out_w": x.shape[3]}, flops, packed)
