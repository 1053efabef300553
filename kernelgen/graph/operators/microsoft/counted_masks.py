"""ONNX Runtime GenAI's files only count the ones of their mask, so they cannot honour every mask."""

from kernelgen.graph.primitives import iota, where
from kernelgen.graph.values import require_all
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.nodes import Input, Reduce, Reshape
from kernelgen.ir.patterns import Add, Cast, Sub
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import reshape_unchecked


def require_honoured_mask(seqlens_k: Tensor, queries: Size, past: Size, is_later: Size) -> None:
    """If `seqlens_k` counts the ones of an input, ends a call in which the count does not say where they are.

    A first prompt may be padded on the right. A later call's mask still shows that padding, and has ones for all its
    new tokens. A mask that is as long as the cache has room for future tokens too, so its end says nothing.
    """
    mask = _counted_mask(seqlens_k)
    if not mask:
        return
    builder = mask.builder
    batch, total = mask.shape
    column = iota(builder, total, 1, 2)
    given = mask.to("s64")
    is_right_padded = given.eq((column <= reshape_unchecked(seqlens_k.to("s64"), (batch, 1))).to("s64"))
    first_new = total - queries * algebra.differs(total, past)
    may_be_padding = (column > 0) & (column < builder.scalar(first_new, "s64"))
    fits_later = given.eq(1) | (given.eq(0) & may_be_padding)
    require_all(
        where(builder.scalar(is_later, "s64").eq(1), fits_later, is_right_padded),
        f"the model only counts the ones in {mask.name!r}, so it cannot honour this mask. "
        "Pad only the first prompt, and on the right, or give each text a stream of its own",
    )
    if "read" not in algebra.kinds(queries):
        builder.counted_masks[mask.name] = queries


def _counted_mask(seqlens_k: Tensor) -> Input | None:
    match _plain(seqlens_k):
        case Sub(count, one) if one.number == 1:
            pass
        case Add(count, minus_one) if minus_one.number == -1:
            pass
        case _:
            return None
    match _plain(count):
        case Reduce("add", source, (1,)) if isinstance(mask := _plain(source), Input) and mask.shape == source.shape:
            return mask if mask.rank == 2 else None
    return None


def _plain(x: Tensor) -> Tensor:
    """The tensor before any casts and reshapes."""
    while isinstance(x, Cast | Reshape):
        x = x.operands[0]
    return x
