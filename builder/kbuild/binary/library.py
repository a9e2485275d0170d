"""Reads the facts about one library from its bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msgspec import structs

from kbuild.binary import elf as elf_format
from kbuild.binary import fatbin, offload
from kbuild.binary.dynamic import Dynamic, read_dynamic
from kbuild.binary.elf import Elf, Section
from kbuild.binary.stream import FileStream, Malformed, PastLimit, Stream
from kbuild.model.arch import is_arch
from kbuild.model.binaries import Fatbin, Image, Library
from kbuild.model.symbols import DEVICE_LINK_PREFIX

_PAGE = 4096
_EXECUTABLE = 1
# With no PT_GNU_STACK, glibc takes the stack to be executable on these.
_EXEC_STACK_BY_DEFAULT = {"x86_64", "i686", "armv7l", "s390x"}
_REGISTER_KERNEL = ("__cudaRegisterFunction", "__hipRegisterFunction")
_LOAD_GPU_CODE = (*_REGISTER_KERNEL, "cuModuleLoad", "cuLibraryLoad", "cudaLibraryLoad")


def is_binary(head: bytes) -> bool:
    return head.startswith((elf_format.MAGIC, fatbin.MAGIC))


def read_library_file(path: Path) -> Library:
    """Read a library on disk, apart from its GPU code."""
    with path.open("rb") as file:
        return read_library(path.name, FileStream(file.fileno()), gpu_code=False)


def read_library(member: str, stream: Stream, *, gpu_code: bool = True) -> Library:
    """This never raises for bad content. Whatever is wrong is recorded in the result."""
    reader = _Reader(stream)
    library = Library(member=member, size=stream.size, machine="unknown", kind="other")
    with reader.recording(reader.damage):
        if stream.read(0, 4) == elf_format.MAGIC:
            library = reader.elf(library, Elf(stream), gpu_code)
        else:
            library = structs.replace(library, machine="cuda", kind="gpu")
            with reader.recording(reader.unreadable):
                fatbins = fatbin.FatbinReader(stream).in_range(0, stream.size)
                library = structs.replace(library, fatbins=tuple(fatbins))
    return structs.replace(library, damage=tuple(reader.damage), unreadable=tuple(reader.unreadable))


class _Reader:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.damage: list[str] = []
        self.unreadable: list[str] = []

    @contextmanager
    def recording(self, malformed: list[str]) -> Iterator[None]:
        """End the block at bad content, and add the reason to `malformed`. A limit always counts as unreadable."""
        try:
            yield
        except Malformed as error:
            malformed.append(str(error))
        except PastLimit as error:
            self.unreadable.append(str(error))

    def elf(self, library: Library, elf: Elf, gpu_code: bool) -> Library:
        kind = _kind(elf)
        library = structs.replace(library, machine=elf.machine, kind=kind)
        if kind == "gpu":
            with self.recording(self.unreadable):
                library = structs.replace(library, fatbins=(Fatbin(offset=0, images=(_bare_image(elf),)),))
        if not library.loadable:
            return library

        containers = fatbin.FatbinReader(self.stream)
        # Where any offset can be read, the section table leads to the GPU code, and the rest need not be searched.
        if gpu_code and not isinstance(self.stream, FileStream):
            with self.recording(self.unreadable):
                containers.scan()
        sections: list[Section] = []
        with self.recording(self.unreadable):
            sections = elf.sections()
        dynamic = Dynamic()
        with self.recording(self.damage):
            dynamic = read_dynamic(elf, sections)
        self.damage.extend(_loader_complaints(elf, dynamic))
        fatbins: list[Fatbin] = []
        if gpu_code and not self.unreadable:
            with self.recording(self.unreadable):
                fatbins = self._gpu_code(containers, sections, dynamic)
        stack = elf.segment(elf_format.PT_GNU_STACK)
        return structs.replace(
            library,
            **structs.asdict(dynamic),
            exec_stack=bool(stack.flags & _EXECUTABLE) if stack else elf.machine in _EXEC_STACK_BY_DEFAULT,
            page_size=min((item.align for item in elf.segments if item.type == elf_format.PT_LOAD), default=0),
            fatbins=tuple(fatbins),
        )

    def _gpu_code(self, containers: fatbin.FatbinReader, sections: list[Section], dynamic: Dynamic) -> list[Fatbin]:
        in_file = [section for section in sections if section.type != elf_format.SHT_NOBITS]
        ranges = {section.name: (section.offset, section.offset + section.size) for section in in_file}
        if b".nv_fatbin" in ranges:
            found = containers.in_range(*ranges[b".nv_fatbin"])
        else:
            if isinstance(self.stream, FileStream) and _loads_gpu_code(dynamic):
                containers.scan()
            # Any code was embedded by hand. The driver never loads __nv_relfatbin, which is not linked yet.
            low, high = ranges.get(b"__nv_relfatbin", (0, 0))
            found = [container for container in containers.anywhere() if not low <= container.offset < high]
        if b".hip_fatbin" in ranges:
            found += offload.read_bundles(self.stream, *ranges[b".hip_fatbin"])
        if not found and _must_hold_gpu_code(dynamic):
            raise Malformed("it registers GPU kernels, but their code was not found")
        return found


def _must_hold_gpu_code(dynamic: Dynamic) -> bool:
    """Relocatable code ends up in the file that has the device link, which may be another one or none."""
    names = [symbol.name for symbol in dynamic.imports]
    registers_kernels = any(name in _REGISTER_KERNEL for name in names)
    return registers_kernels and not any(name.startswith(DEVICE_LINK_PREFIX) for name in names)


def _loads_gpu_code(dynamic: Dynamic) -> bool:
    return any(symbol.name.startswith(_LOAD_GPU_CODE) for symbol in dynamic.imports)


def _kind(elf: Elf) -> Literal["shared", "executable", "object", "gpu", "other"]:
    if elf.machine in ("cuda", "amdgpu"):
        return "gpu"
    if elf.type == elf_format.ET_REL:
        return "object"
    if elf.type not in (elf_format.ET_EXEC, elf_format.ET_DYN) or elf.machine == "unknown":
        return "other"
    dynamic = elf.segment(elf_format.PT_DYNAMIC)
    if dynamic and not dynamic.size:  # A file of debug symbols keeps the headers and none of the contents.
        return "other"
    return "executable" if elf.type == elf_format.ET_EXEC or elf.segment(elf_format.PT_INTERP) else "shared"


def _loader_complaints(elf: Elf, dynamic: Dynamic) -> Iterator[str]:
    loads = [segment for segment in elf.segments if segment.type == elf_format.PT_LOAD]
    if not loads:
        yield "it has no load segment"
    for segment in loads:
        if (segment.address - segment.offset) % max(segment.align, _PAGE):
            yield f"the load segment at address {segment.address:#x} is misaligned with its offset {segment.offset:#x}"
        if segment.size and segment.offset + segment.size > elf.stream.size:
            yield f"the load segment at address {segment.address:#x} runs past the end of the file"
    for name in dynamic.version_needs:
        if name not in dynamic.needed:
            yield f"it needs symbol versions of {name}, which is not among its needed libraries"


def _bare_image(elf: Elf) -> Image:
    """Describe a file that is a cubin or an AMD code object."""
    stream = elf.stream
    if elf.machine == "amdgpu":
        at = stream.find(b"amdgcn-amd-amdhsa-", 0, stream.size)
        match = offload.TARGET.search(stream.read(at, min(64, stream.size - at))) if at >= 0 else None
        if match is None:
            raise Malformed("the code object names no gfx target")
        return Image(kind="gfx", arch=match[1].decode(), size=stream.size)
    if elf.abi_version < 8:
        arch = f"{elf.flags & 0xFF}{'a' if elf.flags & 0x800 else ''}"
    else:
        # CUDA 12.8 marks an `a` target in the flags, and CUDA 13 by attribute 9 of `.nv.compat`.
        compat = [section for section in elf.sections() if section.name == b".nv.compat"]
        attributes = [stream.read(section.offset, min(section.size, 256)) for section in compat]
        specific = elf.flags & 0x8 or any(b"\x02\x09\x01\x00" in data for data in attributes)
        arch = f"{elf.flags >> 8 & 0xFF}{'a' if specific else ''}"
    if not is_arch(arch):
        raise Malformed(f"the cubin has the unknown target {arch}")
    # Only -G records which register holds each variable.
    debug = any(section.name == b".nv_debug_info_reg_sass" for section in elf.sections())
    return Image(kind="sass", arch=arch, size=stream.size, version=f"1.{elf.abi_version}", debug=debug)
