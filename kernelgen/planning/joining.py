"""The products at which a decoder's streams meet, as `runtime/joining.py` runs them."""

from collections.abc import Iterable

from kernelgen.config.signature import Signature
from kernelgen.planning.steps import Address, Arguments, Buffer, Choose, Joinable, RunKernel, Step, bodies_of
from kernelgen.planning.storage import item_bytes


def joinable(signature: Signature, arguments: Arguments) -> Joinable | None:
    """None unless each of a product's arguments is constant, or has a row for each row of the result."""
    if "m" not in signature.sizes:
        return None
    arrays = []
    constants = []
    for argument in signature.arguments:
        slot = signature.slots[argument.name]
        address = arguments[slot]
        match argument.shape:
            case "m", int(columns):
                item = item_bytes(argument.dtype)
                arrays.append((slot, columns * item, item if argument.strided else 0))
            case shape if "m" in shape:
                return None
            case _ if isinstance(address, Address) and address.buffer.kind not in ("constant", "literal"):
                return None
            case _:
                constants.append(address)
    packed = arguments[signature.packed_slot]
    if not isinstance(packed, Address):
        return None
    return Joinable(packed.buffer, tuple(constants), signature.sizes["m"], tuple(arrays))


def meeting_order(steps: Iterable[Step]) -> dict[Buffer, int]:
    """A number for each product's packed weights. Of the products at which streams wait, the lowest runs first.

    The two sides of a merged decoder share most weights. A product that only the second has gets the number of the
    one before it, so that the streams on the first side wait for it.
    """
    orders: dict[Buffer, int] = {}

    def visit(steps: Iterable[Step], order: int, is_second_side: bool) -> None:
        for step in steps:
            if isinstance(step, RunKernel) and step.joinable:
                order = orders.setdefault(step.joinable.packed, order if is_second_side else len(orders))
            for body in bodies_of(step):
                visit(body, order, is_second_side or (isinstance(step, Choose) and body is step.no))

    visit(steps, 0, False)
    return orders
