"""Turn an ELF object into a flat image that runs at any page-aligned address.

It reads the few records that it needs itself, since an ELF library's parsing would show in the time of a first build.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# The parts of a little-endian ELF64 file that are read, and the numbers that its specification gives them.
_FILE = struct.Struct("<18xH20xQ12xHH")  # the machine, the sections' offset and number, and the one with their names
_SECTION = struct.Struct("<IIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")  # its name, its binding and type, its section, and its offset there
_RELOCATION = struct.Struct("<QIIq")  # its offset, its kind, its symbol, and the addend
_X86_64, _AARCH64 = 62, 183
_SYMBOLS, _RELOCATIONS_WITH_ADDENDS = 2, 4  # kinds of sections
_WRITABLE, _LOADED = 1, 2  # their flags


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # of the symbols: the section of their names
    applies_to: int  # of relocations: the section that they change
    alignment: int


class LinkError(RuntimeError):
    """The object needs something that an image cannot have: a fault of the compiler, not of the config."""


class Linked(NamedTuple):
    image: bytes
    symbols: dict[str, int]  # the offset of each global one


def _fits(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LinkError(f"the displacement {value} does not fit in {bits} bits")
    return value & (1 << bits) - 1


def _relative(word: int, address: int, place: int) -> int:
    return _fits(address - place, 32)


def _branch(word: int, address: int, place: int) -> int:
    return word | _fits((address - place) // 4, 26)


def _page(word: int, address: int, place: int) -> int:
    field = _fits((address >> 12) - (place >> 12), 21)
    return word | (field & 3) << 29 | (field >> 2) << 5


@dataclass(frozen=True)
class _Low12:
    """Writes an address's offset in its page, in units of the instruction's access."""

    unit: int

    def __call__(self, word: int, address: int, place: int) -> int:
        if address % self.unit:
            raise LinkError(f"the address {address} is not a multiple of {self.unit}")
        return word | (address & 0xFFF) // self.unit << 10


# By their numbers in each architecture's ELF ABI. Each gives the 32-bit word at `place` that refers to `address`.
_RELOCATIONS: dict[int, dict[int, Callable[[int, int, int], int]]] = {
    _X86_64: {
        2: _relative,  # PC32
        4: _relative,  # PLT32
    },
    _AARCH64: {
        261: _relative,  # PREL32
        275: _page,  # ADR_PREL_PG_HI21
        277: _Low12(1),  # ADD_ABS_LO12_NC
        278: _Low12(1),  # LDST8_ABS_LO12_NC
        282: _branch,  # JUMP26
        283: _branch,  # CALL26
        284: _Low12(2),  # LDST16_ABS_LO12_NC
        285: _Low12(4),  # LDST32_ABS_LO12_NC
        286: _Low12(8),  # LDST64_ABS_LO12_NC
        299: _Low12(16),  # LDST128_ABS_LO12_NC
    },
}


def link(elf: bytes) -> Linked:
    machine, first, count, section_names = _FILE.unpack_from(elf)
    sections = [_Section(*_SECTION.unpack_from(elf, first + i * _SECTION.size)) for i in range(count)]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    (table,) = (section for section in sections if section.kind == _SYMBOLS)
    symbols = list(_SYMBOL.iter_unpack(contents(table)))

    def name_at(start: int, strings: int = table.link) -> str:
        place = sections[strings].offset + start
        return elf[place : elf.index(0, place)].decode()

    image = bytearray()
    starts: dict[int, int] = {}  # of the sections in the image, by their numbers
    for index, section in enumerate(sections):
        if section.flags & _LOADED and section.size and name_at(section.name, section_names) != ".eh_frame":
            if section.flags & _WRITABLE:
                raise LinkError(f"the section {name_at(section.name, section_names)} is writable")
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[index] = len(image)
            image += contents(section)

    def address_of(symbol: int) -> int:
        name, _, section, offset = symbols[symbol]
        if section not in starts:
            raise LinkError(f"the symbol {name_at(name)} is undefined")
        return int(starts[section] + offset)

    known = _RELOCATIONS[machine]
    exported = {name_at(name): address_of(i) for i, (name, binding, _, _) in enumerate(symbols) if binding >> 4}
    for section in sections:
        if section.kind == _RELOCATIONS_WITH_ADDENDS and section.applies_to in starts:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(contents(section)):
                if kind not in known:
                    raise LinkError(f"the relocation {kind} is not position-independent, or not known")
                place = starts[section.applies_to] + offset
                word = int.from_bytes(image[place : place + 4], "little")
                image[place : place + 4] = known[kind](word, address_of(symbol) + addend, place).to_bytes(4, "little")
    return Linked(bytes(image), exported)
