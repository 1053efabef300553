"""Turn an ELF object into a flat image that runs at any page-aligned address."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from elftools.elf.constants import SH_FLAGS
from elftools.elf.descriptions import describe_reloc_type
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


def _adr(word: int, distance: int) -> int:
    field = _fits(distance, 21)
    return word | (field & 3) << 29 | (field >> 2) << 5


@dataclass(frozen=True)
class _Low12:
    """The offset in its page, in units of the instruction's access."""

    unit: int

    def __call__(self, word: int, address: int, place: int) -> int:
        if address % self.unit:
            raise LinkError(f"the address {address} is not a multiple of {self.unit}")
        return word | (address & 0xFFF) // self.unit << 10


# Each gives the 32-bit word at `place` that refers to `address`.
_RELOCATIONS: dict[str, Callable[[int, int, int], int]] = {
    **dict.fromkeys(
        ("R_X86_64_PC32", "R_X86_64_PLT32", "R_AARCH64_PREL32"), lambda word, address, place: _fits(address - place, 32)
    ),
    **dict.fromkeys(
        ("R_AARCH64_CALL26", "R_AARCH64_JUMP26"), lambda word, address, place: word | _fits(address - place >> 2, 26)
    ),
    "R_AARCH64_ADR_PREL_LO21": lambda word, address, place: _adr(word, address - place),
    "R_AARCH64_ADR_PREL_PG_HI21": lambda word, address, place: _adr(word, (address >> 12) - (place >> 12)),
    "R_AARCH64_ADD_ABS_LO12_NC": _Low12(1),
    **{f"R_AARCH64_LDST{bits}_ABS_LO12_NC": _Low12(bits // 8) for bits in (8, 16, 32, 64, 128)},
}


def _is_loaded(section: Section) -> bool:
    return bool(section["sh_flags"] & SH_FLAGS.SHF_ALLOC) and section.name != ".eh_frame"


def link(elf_object: bytes) -> Linked:
    elf = ELFFile(io.BytesIO(elf_object))
    sections = list(elf.iter_sections())
    image, starts = bytearray(), {}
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
    exported = {symbol.name: offset(symbol) for symbol in symbols if symbol["st_info"]["bind"] != "STB_LOCAL"}
    for section in sections:
        if isinstance(section, RelocationSection) and section["sh_info"] in starts:
            for relocation in section.iter_relocations():
                kind = describe_reloc_type(relocation["r_info_type"], elf)
                if kind not in _RELOCATIONS:
                    raise LinkError(f"the relocation {kind} is not position-independent, or not known")
                place = starts[section["sh_info"]] + relocation["r_offset"]
                address = offset(symbols[relocation["r_info_sym"]]) + relocation["r_addend"]
                word = int.from_bytes(image[place : place + 4], "little")
                image[place : place + 4] = _RELOCATIONS[kind](word, address, place).to_bytes(4, "little")
    return Linked(bytes(image), exported)
