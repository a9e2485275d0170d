"""Reads NVIDIA's fatbins. A container holds one source file's code, as a 16-byte header and one entry per image."""

import re
import struct
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from msgspec import UNSET

from kbuild.binary.inflate import inflate, inflate_head
from kbuild.binary.stream import Malformed, PastLimit, Stream
from kbuild.model.arch import is_arch
from kbuild.model.binaries import Fatbin, Image

# A container starts with the magic number, version 1 and the header's size.
MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
MAX_IMAGES = 200_000  # This is for one file. The largest published libraries have about 10,000.
MAX_IMAGE_BYTES = 512 << 20

_ENTRY = struct.Struct("<H2xIQIIHHIIIQ")
_SMALLEST_ENTRY = 48
_KINDS: dict[int, Literal["ptx", "sass", "lto", "tile"]] = {1: "ptx", 2: "sass", 8: "lto", 128: "tile"}
_CONCATENATED = 256  # `nvcc --concat` compresses several images together, as one entry of this kind.
_PLAIN_HEADER = 64
_UNPACKED_SIZE_AT = 56
# These are bits of an entry's flags.
_DEBUG = 0x2
_COMPRESSIONS: dict[int, Literal["zstd", "lz4"]] = {0x8000: "zstd", 0x2000: "lz4"}
_ARCH_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_KERNEL_SECTION = re.compile(rb"\0\.text\.([\w$.]{1,2000})")


class _Header(NamedTuple):
    kind: int
    size: int  # In the list of a concatenated entry, this is the image's offset instead.
    payload_size: int
    packed_size: int
    options_at: int
    minor: int
    major: int
    arch: int
    name_at: int
    name_size: int
    flags: int


class FatbinReader:
    """Finds containers by their magic as the stream passes, before the section table says where they are."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._found: dict[int, tuple[Fatbin, int]] = {}
        self._images = 0

    def scan(self) -> None:
        stream = self._stream
        offset = 0
        while (offset := stream.find(MAGIC, offset, stream.size)) >= 0:
            try:
                self._found[offset] = self._container(offset, stream.size)
                offset = self._found[offset][1]
            except Malformed:  # The CUDA runtime holds the magic as a constant.
                offset = max(offset + len(MAGIC), stream.earliest_cheap_offset)

    def anywhere(self) -> list[Fatbin]:
        return [fatbin for fatbin, _ in self._found.values() if fatbin.images]

    def in_range(self, start: int, end: int) -> list[Fatbin]:
        """Return the containers of a section. They must fill it, apart from zero padding."""
        fatbins = []
        offset = start if start in self._found else self._stream.skip_zeros(start, end)
        while offset < end:
            fatbin, offset = self._found.get(offset) or self._container(offset, end)
            fatbins.append(fatbin)
        return [fatbin for fatbin in fatbins if fatbin.images]

    def unpack(self, fatbin: Fatbin, wanted: Collection[Image]) -> Iterator[tuple[Image, bytes]]:
        """Yield some images of a container that was read before, each with its cubin or its PTX text."""
        position = fatbin.offset + 16
        done = 0
        while done < len(fatbin.images):
            header = self._header(position)
            held = self._concatenated(position, header) if header.kind == _CONCATENATED else [(position, header)]
            images = fatbin.images[done : done + len(held)]
            if any(image in wanted for image in images):
                data = self._payload(position, header, images[0].compression)
                for image, (_, inner) in zip(images, held, strict=False):
                    if image in wanted:
                        yield image, data[inner.size :][: inner.payload_size] if image.concatenated else data
            done += len(held)
            position += header.size + header.payload_size

    def _payload(self, offset: int, header: _Header, compression: str) -> bytes:
        stored = size = header.payload_size
        if compression != "none":
            stored = header.packed_size
            size = int.from_bytes(self._stream.read(offset + _UNPACKED_SIZE_AT, 8), "little")
        if max(stored, size) > MAX_IMAGE_BYTES:
            raise PastLimit(f"it has a GPU image of over {MAX_IMAGE_BYTES >> 20} MiB")
        return inflate(self._stream.read(offset + header.size, stored), compression, size)

    def _count(self) -> None:
        self._images += 1
        if self._images > MAX_IMAGES:
            raise PastLimit(f"it has over {MAX_IMAGES} GPU images")

    def _container(self, offset: int, limit: int) -> tuple[Fatbin, int]:
        """Return a container, and the offset after its padding."""
        self._count()
        start = self._stream.read(offset, 16)
        end = offset + 16 + int.from_bytes(start[8:], "little")
        if not start.startswith(MAGIC) or end > limit:
            raise Malformed(f"no fatbin of a known layout at offset {offset:#x}")
        images = []
        source = ""
        names = None
        position = offset + 16
        while position < end:
            header = self._header(position)
            payload = position + header.size
            following = payload + header.payload_size
            if header.size < _SMALLEST_ENTRY or following > end:
                raise Malformed(f"the fatbin entry at offset {position:#x} runs past its container")
            held = self._concatenated(position, header) if header.kind == _CONCATENATED else [(position, header)]
            unpacked = sum(inner.payload_size for _, inner in held)
            for at, inner in held:
                # Images that are compressed together each get their share of the entry's size.
                size = (following - position) * (inner.payload_size or 1) // (unpacked or 1)
                images.append(_image(inner, size, header, at))
                source = source or self._source(at, inner, payload)
            if names is None and images[-1].kind == "sass":
                names = self._head(images[-1], payload, following)
            position = following
        # A cubin begins with its section names, and each kernel has a section. Its symbols' names follow.
        kernel = _KERNEL_SECTION.search(names or b"")
        # Only one cubin was looked at, so the fatbin counts as empty only if it has no other architecture.
        saw_all_sections = (names or b"").count(b"\0.shstrtab\0") > 1 and len({image.arch for image in images}) == 1
        name = kernel[1].decode() if kernel else ""
        empty = saw_all_sections and not kernel
        fatbin = Fatbin(offset=offset, source=source, kernel=name, empty=empty, images=tuple(images))
        return fatbin, self._stream.skip_zeros(end, limit)

    def _header(self, offset: int) -> _Header:
        self._count()
        return _Header(*_ENTRY.unpack(self._stream.read(offset, _ENTRY.size)))

    def _concatenated(self, offset: int, outer: _Header) -> list[tuple[int, _Header]]:
        """Return the offset and the header of each image. They follow the entry's own header and their count."""
        count = int.from_bytes(self._stream.read(offset + _PLAIN_HEADER, 4), "little")
        position = offset + _PLAIN_HEADER + 8
        headers: list[tuple[int, _Header]] = []
        while len(headers) < count and position + _PLAIN_HEADER <= offset + outer.size:
            header = self._header(position)
            headers.append((position, header))
            # A header ends with its options or its name, which is followed by a NUL and padded to 8 bytes.
            text_end = header.name_at + header.name_size
            if header.options_at:
                text_end = sum(struct.unpack("<II", self._stream.read(position + header.options_at, 8)))
            position += max(_PLAIN_HEADER, (text_end + 8) & ~7)
        if not headers or len(headers) < count or position != offset + outer.size:
            raise Malformed(f"the concatenated fatbin entry at offset {offset:#x} has an unknown layout")
        return headers

    def _source(self, offset: int, header: _Header, end: int) -> str:
        if not 0 < header.name_size <= 4096 or header.name_at + header.name_size > min(end - offset, 1 << 16):
            return ""
        name = self._stream.read(offset + header.name_at, header.name_size)
        return name.rstrip(b"\0").decode(errors="replace").strip()

    def _head(self, image: Image, start: int, end: int) -> bytes:
        # zstd gives nothing until it has a whole block, of up to 128 KiB.
        wanted = (132 << 10) if image.compression == "zstd" else 2048
        try:
            return inflate_head(self._stream.read(start, min(wanted, end - start)), image.compression, 2048)
        except Malformed:  # It is read only for a label.
            return b""


def _image(header: _Header, size: int, entry: _Header, offset: int) -> Image:
    """`entry` is the header of the entry that holds the image. Unless that is concatenated, it is the image's own."""
    arch = str(header.arch) + next((suffix for bit, suffix in _ARCH_SUFFIXES.items() if header.flags & bit), "")
    if header.kind not in _KINDS or not is_arch(arch):
        raise Malformed(f"the fatbin entry at offset {offset:#x} has unknown kind {header.kind} or target {arch}")
    kind = _KINDS[header.kind]
    # Tile IR keeps both numbers of its version in the first field.
    major, minor = divmod(header.major, 256) if kind == "tile" else (header.major, header.minor)
    return Image(
        kind=kind,
        arch=arch,
        size=size,
        version=f"{major}.{minor}",
        compression=next((method for bit, method in _COMPRESSIONS.items() if entry.flags & bit), "none"),
        debug=bool(header.flags & _DEBUG),
        concatenated=entry.kind == _CONCATENATED or UNSET,
    )
