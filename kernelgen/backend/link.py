"""Turn an ELF object into a flat image that runs at any page-aligned address."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import Section, Symbol, SymbolTableSection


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
_RELOCATIONS: dict[str, dict[int, Callable[[int, int, int], int]]] = {
    "EM_X86_64": {
        2: _relative,  # PC32
        4: _relative,  # PLT32
    },
    "EM_AARCH64": {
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


def _is_loaded(section: Section) -> bool:
    return bool(section["sh_flags"] & SH_FLAGS.SHF_ALLOC) and section.name != ".eh_frame"


def link(elf_object: bytes) -> Linked:
    elf = ELFFile(io.BytesIO(elf_object))
    sections = list(elf.iter_sections())
    image = bytearray()
    starts: dict[int, int] = {}  # of the sections in the image, by their numbers
    for index, section in enumerate(sections):
        if _is_loaded(section) and section["sh_size"]:
            if section["sh_flags"] & SH_FLAGS.SHF_WRITE:
                raise LinkError(f"the section {section.name} is writable")
            image += bytes(-len(image) % max(section["sh_addralign"], 1))
            starts[index] = len(image)
            image += section.data()

    def offset(symbol: Symbol) -> int:
        if symbol["st_shndx"] not in starts:
            raise LinkError(f"the symbol {symbol.name} is undefined")
        return int(starts[symbol["st_shndx"]] + symbol["st_value"])

    symbols = [s for table in sections if isinstance(table, SymbolTableSection) for s in table.iter_symbols()]
    known = _RELOCATIONS[elf["e_machine"]]
    exported = {symbol.name: offset(symbol) for symbol in symbols if symbol["st_info"]["bind"] != "STB_LOCAL"}
    for section in sections:
        if isinstance(section, RelocationSection) and section["sh_info"] in starts:
            for relocation in section.iter_relocations():
                kind = relocation["r_info_type"]
                if kind not in known:
                    raise LinkError(f"the relocation {kind} is not position-independent, or not known")
                place = starts[section["sh_info"]] + relocation["r_offset"]
                address = offset(symbols[relocation["r_info_sym"]]) + relocation["r_addend"]
                word = int.from_bytes(image[place : place + 4], "little")
                image[place : place + 4] = known[kind](word, address, place).to_bytes(4, "little")
    return Linked(bytes(image), exported)
