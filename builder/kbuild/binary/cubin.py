"""Reads the kernels of one cubin or one PTX file."""

import io
import re
import struct
from collections.abc import Iterator

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Section
from msgspec import Struct, structs

from kbuild.binary.stream import Malformed
from kbuild.model.kernels import Resources

_SYMBOL = struct.Struct("<I1xBH16x")  # These are the name, `st_other` and the section.
_IS_KERNEL = 0x10  # This bit of `st_other`, which pyelftools hides, tells a kernel from a device function.
_RECORD = struct.Struct("<BBH")
_SIZED = 4  # A record of this format is followed by as many bytes as its value says.
# These records of `.nv.info` hold a symbol's index and a number.
_REGISTERS = 0x2F
_STACK = 0x12
# These records are in `.nv.info.KERNEL`.
_BLOCK_SIZES = (0x05, 0x10)  # They come from __launch_bounds__, and from PTX's .reqntid.
_ANNOTATIONS = 0x55
_SPILL_OR_REFILL = 1
# An old cubin has its CUDA as the ELF header's version, such as 124. CUDA 12.4 marks no spills, and 12.8 does.
_WITHOUT_SPILL_MARKS = range(2, 128)
_UNKNOWN_STACK = 0xFFFFFFFF  # The kernel is recursive.
# An instruction has 128 bits from sm_70 on. Its low 9 bits are the operation, and bits 73 to 75 the size of an access.
_STORES = (0x187, 0x188)  # These are STL and STS.
_ACCESS_BYTES = (1, 1, 2, 2, 4, 8, 16, 16)
_PTX_KERNEL = re.compile(rb"^[ \t]*(?:\.(?:visible|weak)\s+)*\.entry\s+([\w$%]+)", re.MULTILINE)
_PTXAS = re.compile(rb"\0ptxas\0[^\0]*, V([0-9.]+)\0[^\0]*\0([^\0]*)\0")


class Cubin(Struct, frozen=True):
    kernels: dict[str, Resources]
    # Cubins record the version of ptxas and its options from CUDA 13.0 on, and for Blackwell from 12.8 on.
    compiler: str = ""
    options: str = ""


def ptx_kernels(text: bytes) -> list[str]:
    return [name.decode() for name in _PTX_KERNEL.findall(text)]


def read_cubin(data: bytes) -> Cubin:
    try:
        sections = {section.name: section for section in ELFFile(io.BytesIO(data)).iter_sections()}
        kernels = dict(_kernels(sections))
        if int.from_bytes(data[20:24], "little") in _WITHOUT_SPILL_MARKS:
            kernels = {name: _with_unknown_spills(resources) for name, resources in kernels.items()}
        tool = _PTXAS.search(_contents(sections, ".note.nv.tkinfo"))
    except (ELFError, struct.error, ValueError, OverflowError, MemoryError) as error:
        raise Malformed(f"a cubin is damaged: {error}") from None
    if tool is None:
        return Cubin(kernels)
    return Cubin(kernels, tool[1].decode(), tool[2].decode(errors="replace"))


def _with_unknown_spills(resources: Resources) -> Resources:
    """Spills go on the stack, so a kernel with no stack has none."""
    if resources.stack and not resources.spills:
        return structs.replace(resources, spill_stores=None, spill_loads=None)
    return resources


def _contents(sections: dict[str, Section], name: str) -> bytes:
    section = sections.get(name)
    if section is None:
        return b""
    # `Section.data` would allocate whatever size a damaged header gives.
    section.stream.seek(section["sh_offset"])
    return bytes(section.stream.read(section["sh_size"]))


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the id and the contents of each record that has contents."""
    position = 0
    while position < len(data):
        form, attribute, value = _RECORD.unpack_from(data, position)
        position += _RECORD.size
        if form == _SIZED:
            yield attribute, data[position : position + value]
            position += value


def _kernels(sections: dict[str, Section]) -> Iterator[tuple[str, Resources]]:
    numbers = {}
    for attribute, contents in _records(_contents(sections, ".nv.info")):
        if attribute in (_REGISTERS, _STACK):
            symbol, value = struct.unpack("<II", contents)
            numbers[symbol, attribute] = value
    names = _contents(sections, ".strtab")
    for index, (name_at, other, section) in enumerate(_SYMBOL.iter_unpack(_contents(sections, ".symtab"))):
        if other & _IS_KERNEL and section:
            name = names[name_at : names.index(b"\0", name_at)].decode(errors="replace")
            yield name, _resources(sections, name, numbers.get((index, _REGISTERS), 0), numbers.get((index, _STACK), 0))


def _resources(sections: dict[str, Section], name: str, registers: int, stack: int) -> Resources:
    max_threads = None
    spill_offsets = []
    for attribute, contents in _records(_contents(sections, f".nv.info.{name}")):
        if attribute in _BLOCK_SIZES:
            x, y, z = struct.unpack("<III", contents)
            max_threads = x * y * z
        elif attribute == _ANNOTATIONS:
            spill_offsets += [at for kind, at in struct.iter_unpack("<II", contents) if kind == _SPILL_OR_REFILL]
    stores, loads = _spilled_bytes(_contents(sections, f".text.{name}"), spill_offsets) if spill_offsets else (0, 0)
    shared = sections.get(f".nv.shared.{name}")
    return Resources(
        registers=registers,
        stack=0 if stack == _UNKNOWN_STACK else stack,
        spill_stores=stores,
        spill_loads=loads,
        shared_memory=shared["sh_size"] if shared else 0,
        max_threads=max_threads,
    )


def _spilled_bytes(code: bytes, offsets: list[int]) -> tuple[int, int]:
    """Return the bytes that the instructions at these offsets store, and the bytes that they load."""
    stores = 0
    loads = 0
    for offset in offsets:
        instruction = int.from_bytes(code[offset : offset + 16], "little")
        size = _ACCESS_BYTES[instruction >> 73 & 7]
        if instruction & 0x1FF in _STORES:
            stores += size
        else:
            loads += size
    return stores, loads
