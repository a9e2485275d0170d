"""Lists the kernels of a wheel. This unpacks every cubin, so only the commands that need kernels do it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct, structs

from kbuild.binary.cubin import ptx_kernels, read_cubin
from kbuild.binary.demangle import demangle
from kbuild.binary.fatbin import MAGIC, MAX_IMAGE_BYTES, FatbinReader
from kbuild.binary.stream import Malformed, PastLimit, Stream
from kbuild.model.arch import loaded_on
from kbuild.model.binaries import Fatbin, Image, Library
from kbuild.model.gpus import Capability
from kbuild.model.kernels import Kernel, Resources, occupancy
from kbuild.model.wheel_facts import WheelFacts
from kbuild.wheel.archive import Archive, Damaged

# These options of ptxas name its files and its target, or only affect its messages.
_PLAIN_OPTIONS = re.compile(r"(?<!\S)(?:(?:-arch|-o|-m) \S+|\S+\.ptx|-v|-warn-\S+)(?!\S)")
# In relocatable code, nvcc puts this before the mangled name of a kernel that is private to its file.
_STATIC_PREFIX = re.compile(r"^__nv_static_\w+?_(?=_ZN?L?\d)")
_NAMES_AT_ONCE = 5000  # The demangler has a time limit.

ImageFilter = Callable[[Fatbin, Image], bool]


class WheelKernels(Struct, frozen=True):
    kernels: list[Kernel]
    compilers: set[str]  # These versions of ptxas made the cubins.
    options: set[str]  # Each entry is the options that ptxas had for some cubin.
    unreadable: list[str]


def read_kernels(path: Path, facts: WheelFacts, gpu: Capability | None = None) -> WheelKernels:
    """List the kernels of all SASS. With `gpu`, list those of the SASS or PTX that its driver would load."""

    def is_wanted(fatbin: Fatbin, image: Image) -> bool:
        if gpu is None:
            return image.kind == "sass"
        sass = loaded_on(gpu, fatbin.archs("sass"))
        return (image.kind, image.arch) == (
            ("sass", sass) if sass else ("ptx", loaded_on(gpu, (), fatbin.archs("ptx")))
        )

    found = WheelKernels([], set(), set(), [])
    libraries = [library for library in facts.libraries if library.archs("sass") or library.archs("ptx")]
    with path.open("rb") as file:
        for library in libraries:
            try:
                archive = Archive(file)
                entry = next(entry for entry in archive.entries if entry.name == library.member)
                _read_library(archive.stream(entry), library, is_wanted, found)
            except (Malformed, PastLimit, Damaged) as error:
                found.unreadable.append(f"the kernels of {library.member}: {error}")
    return structs.replace(found, kernels=_named(found.kernels))


def _read_library(stream: Stream, library: Library, is_wanted: ImageFilter, found: WheelKernels) -> None:
    for fatbin, image, code in _images(stream, library, is_wanted):
        kernels: dict[str, Resources | None] = {}
        if image.kind == "ptx":
            kernels.update(dict.fromkeys(ptx_kernels(code)))
        else:
            cubin = read_cubin(code)
            kernels.update(cubin.kernels)
            if cubin.compiler and cubin.kernels:
                found.compilers.add(cubin.compiler)
                found.options.add(" ".join(_PLAIN_OPTIONS.sub("", cubin.options).split()))
        for symbol, resources in kernels.items():
            kernel = Kernel(
                name=symbol,
                symbol=symbol,
                member=library.member,
                source=fatbin.source,
                arch=image.arch,
                resources=resources,
                occupancy=occupancy(resources, image.arch) if resources else None,
            )
            found.kernels.append(kernel)


def _images(stream: Stream, library: Library, is_wanted: ImageFilter) -> Iterator[tuple[Fatbin, Image, bytes]]:
    """Yield the images in the order of their offsets, so that the member is inflated only once."""
    is_bare_cubin = library.kind == "gpu" and stream.read(0, len(MAGIC)) != MAGIC
    reader = FatbinReader(stream)
    for fatbin in sorted(library.fatbins, key=lambda fatbin: fatbin.offset):
        wanted = {image for image in fatbin.images if is_wanted(fatbin, image)}
        if wanted and is_bare_cubin:
            yield fatbin, fatbin.images[0], stream.read(0, min(stream.size, MAX_IMAGE_BYTES))
        elif wanted:
            yield from ((fatbin, image, code) for image, code in reader.unpack(fatbin, wanted))


def _named(kernels: list[Kernel]) -> list[Kernel]:
    symbols = sorted({kernel.symbol for kernel in kernels})
    names: dict[str, str] = {}
    for start in range(0, len(symbols), _NAMES_AT_ONCE):
        batch = symbols[start : start + _NAMES_AT_ONCE]
        names.update(zip(batch, demangle([_STATIC_PREFIX.sub("", symbol) for symbol in batch]), strict=True))
    return [structs.replace(kernel, name=names[kernel.symbol]) for kernel in kernels]
