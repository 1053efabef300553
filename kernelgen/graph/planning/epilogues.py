"""Products as steps, with the maps that follow them as their epilogue."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen.config import parse_step
from kernelgen.config.base import MAX_SIZE
from kernelgen.config.post_ops import MAX_POST_OPS
from kernelgen.config.steps import declare
from kernelgen.graph import algebra
from kernelgen.graph.algebra import Size
from kernelgen.graph.planning.formula import Formula
from kernelgen.graph.planning.groups import CHANNELS_LAST
from kernelgen.graph.planning.indexing import flatten
from kernelgen.graph.planning.steps import Address, Block, Buffer, Pack, Run
from kernelgen.graph.planning.storage import Layout, Storage, dense_strides, item_bytes
from kernelgen.graph.products import PRODUCT_TYPES
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import permute, reshape_unchecked

FEW_COLUMNS, LIGHT_TERMS = 4, 8  # on vectors that are mostly empty, a longer formula is better left to a nest


class Epilogue(NamedTuple):
    fields: dict[str, Any]  # of the product's config
    arguments: dict[str, Address]
    sizes: tuple[Size, ...]  # how the root then lies in memory, as `Storage.allocate` takes it
    order: Sequence[int]
    nodes: list[int]
    overwritable: list[Buffer]


def epilogue(formula: Formula, root: Tensor, product: Tensor) -> Epilogue | None:
    """If the root is an elementwise function of the product, and of arrays that a product's kernel can fetch."""
    formula.product, loops = product, formula.loops
    last = formula.value(root, formula.over(root))
    if len(formula.product_indices) != 1 or root.count != product.count or last != len(formula.terms) - 1:
        return None
    (index,), axes = formula.product_indices, CHANNELS_LAST if product.op == "conv" else range(product.rank)
    shape = [product.shape[axis] for axis in axes]
    loops.split_for(flat := flatten((index[axis] for axis in axes), shape))
    offset, strides, rest = loops.strides(flat)
    order = loops.dense_order(strides, range(len(strides)))
    if order is None or offset != 0 or rest != 0:
        return None
    kinds = [("tensor", [0] * len(strides)), ("full", strides)]
    for count in range(len(order) + 1):
        if algebra.product(loops.extents[loop] for loop in order[count:]) == shape[-1]:
            kinds.append(("channel", [stride * (loop in order[count:]) for loop, stride in enumerate(strides)]))
    terms, post_ops, arguments = [], [], dict[str, Address]()
    for term in formula.terms:
        if term.dtype not in PRODUCT_TYPES or term.op in ("cast", "bitcast", "reduce", "scan", "where"):
            return None
        fields = {name: getattr(term, name) for name in ("op", "dtype", "operands", "text", "alpha", "beta")}
        if term.buffer:
            start, own, _ = loops.strides(term.size)
            if (kind := next((kind for kind, expected in kinds if own == expected), None)) is None or term.operands:
                return None
            name = fields["text"] = f"a{len(arguments)}"
            arguments[name] = Address(term.buffer, start * item_bytes(term.dtype))
            post_ops.append(declare(name, kind, term.dtype))
        terms.append({name: value for name, value in fields.items() if value})
    is_heavy = len(terms) > LIGHT_TERMS or any(term.op in ("logistic", "tanh", "exp", "erf") for term in formula.terms)
    if len(post_ops) > MAX_POST_OPS or (is_heavy and algebra.at_least(FEW_COLUMNS, shape[-1])):
        return None
    differing = {x.buffer for x in formula.terms if x.buffer and (x.size, x.dtype) != (flat, root.dtype)}
    overwritable = [x.buffer for x in formula.terms if x.buffer and x.buffer not in differing]
    fields = {"post_ops": post_ops, "formula": terms}
    return Epilogue(
        fields, arguments, tuple(loops.extents), order, sorted({product.node, *formula.nodes}), overwritable
    )


class Call(NamedTuple):
    """What a product's config and its argument block are made of."""

    config: dict[str, Any]
    arrays: dict[str, Layout]
    sizes: dict[str, Size]
    flops: Size
    weights: Tensor | None = None  # if they are packed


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
        self._packed: dict[tuple[Tensor, int], Buffer] = {}

    def emit(self, root: Tensor, product: Tensor, epilogue: Epilogue) -> None:
        storage, call = self._storage, self._convolution(product) if product.op == "conv" else self._matmul(product)
        config = call.config | {"dst": root.dtype} | epilogue.fields
        kernel, arrays = storage.kernel(config), call.arrays | {k: Layout(x, ()) for k, x in epilogue.arguments.items()}
        packed: Address | int = 0
        if call.weights:
            weights = {"weights": arrays.pop("weights")}
            packed = Address(self.pack(call.weights, kernel, block_of(config, weights, dict.fromkeys(call.sizes, 0))))
        storage.views[root] = view = storage.allocate(root, epilogue.sizes, epilogue.order)
        dst = view.base.data
        block = [*block_of(config, arrays | {"dst": Layout(Address(dst), ())}, call.sizes)[:-1], packed]
        traffic = dst.size + sum(x.count * item_bytes(x.dtype) for x in product.operands)
        traffic += sum(address.buffer.size for address in epilogue.arguments.values())
        factors = [layout.address.buffer for layout in call.arrays.values()]
        overwritable = [buffer for buffer in epilogue.overwritable if buffer not in factors]
        storage.add(Run(kernel, block, dst, product.op, epilogue.nodes, call.flops, traffic, overwritable), dst)

    def pack(self, weights: Tensor, kernel: int, block: Block) -> Buffer:
        storage = self._storage
        if not weights.constant or (weights, kernel) not in self._packed:
            size = algebra.unknown("packed", str(kernel), (0, 2**60), 4 * algebra.typical(weights.count), kernel)
            buffer = self._packed[weights, kernel] = storage.buffer(size, weights.constant)
            storage.add(Pack(kernel, block, buffer), buffer)
        return self._packed[weights, kernel]

    def _matrix(self, x: Tensor) -> tuple[dict[str, Any], Layout]:
        """An operand's fields, and its strides as it is stored."""
        swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        for transposed, view in ((False, x), (True, permute(x, swapped))):
            if (layout := self._storage.layout(view)) and layout.strides[-1] == 1:
                strided = layout.strides != dense_strides(view.shape)
                return {"dtype": x.dtype, "transposed": transposed, "strided": strided}, layout
        return {"dtype": x.dtype}, Layout(self._dense(x), dense_strides(x.shape))

    def _matmul(self, x: Tensor) -> Call:
        a, b = x.operands
        (k, n), batch = b.shape[-2:], () if b.rank == 2 else (algebra.product(b.shape[:-2]),)
        m = a.shape[-2] if batch else algebra.product(a.shape[:-1])
        src, src_layout = self._matrix(reshape_unchecked(a, (*batch, m, k)))
        weights, weights_layout = self._matrix(reshape_unchecked(b, (*batch, k, n)))
        const, sizes = b.constant and not batch, {"m": m, "n": n, "k": k, **dict(zip(["batch"], batch, strict=False))}
        config = {"op": "matmul", **{name: fixed(size) for name, size in sizes.items()}, "sizes": hints(sizes)}
        config |= {"src": src, "weights": weights | {"const": const}}
        arrays = {"src": src_layout, "weights": weights_layout}
        return Call(config, arrays, sizes, 2 * x.count * k, b if const else None)

    def _convolution(self, x: Tensor) -> Call:
        (image, weights), window = x.operands, x.data
        sizes = dict(zip("nchw", image.shape, strict=True))
        config = {
            "op": "conv2d", "shape": list(map(fixed, image.shape)), "out_channels": x.shape[1],
            "kernel": weights.shape[2:], "stride": window.strides, "dilation": window.dilations,
            "padding": window.before + window.after, "groups": window.groups, "layout": "nhwc",
            "src": image.dtype, "weights": weights.dtype, "algorithm": "auto" if self._winograd(x) else "direct",
            "sizes": hints(sizes),
        }  # fmt: skip
        for name, taps, step, *margins in zip(
            "hw", weights.shape[2:], window.dilations, window.before, window.after, strict=True
        ):
            if hint := config["sizes"].get(name):
                hint["typical"] = max(hint["typical"], (taps - 1) * step + 1 - sum(margins))
        src = self._dense(permute(image, CHANNELS_LAST))
        arrays = {"src": Layout(src, ()), "weights": Layout(self._dense(weights), ())}
        flops = 2 * x.count * algebra.product(weights.shape[1:])
        return Call(config, arrays, sizes | {"out_h": x.shape[2], "out_w": x.shape[3]}, flops, weights)
