"""Unpacks a compressed payload, either whole or only as far as its first bytes."""

import zlib

from kbuild.binary.stream import Malformed


def inflate(data: bytes, compression: str, size: int) -> bytes:
    if compression != "lz4":
        return inflate_head(data, compression, size)
    import lz4.block

    try:
        return bytes(lz4.block.decompress(data, uncompressed_size=size))
    except lz4.block.LZ4BlockError as error:
        raise Malformed(f"damaged lz4 data: {error}") from None


def inflate_head(data: bytes, compression: str, size: int) -> bytes:
    if compression == "zstd":
        import zstandard

        try:
            return zstandard.ZstdDecompressor(max_window_size=1 << 27).stream_reader(data).read(size)
        except zstandard.ZstdError as error:
            raise Malformed(f"damaged zstd data: {error}") from None
    if compression == "zlib":
        try:
            return zlib.decompressobj().decompress(data, size)
        except zlib.error as error:
            raise Malformed(f"damaged zlib data: {error}") from None
    return _lz4_head(data, size) if compression == "lz4" else data[:size]


def _lz4_head(data: bytes, size: int) -> bytes:
    """The lz4 package can only unpack a block whole, and one block may be hundreds of megabytes."""
    out = bytearray()
    position = 0

    def length(nibble: int) -> int:
        nonlocal position
        more = nibble == 15
        while more and position < len(data):
            nibble += data[position]
            more = data[position] == 255
            position += 1
        return nibble

    while position < len(data) and len(out) < size:
        token = data[position]
        position += 1
        literals = length(token >> 4)
        out += data[position : position + literals]
        distance = int.from_bytes(data[position + literals : position + literals + 2], "little")
        position += literals + 2
        if not 0 < distance <= len(out):
            break
        repeated = min(length(token & 15) + 4, size)
        out += (out[-distance:] * (repeated // distance + 1))[:repeated]
    return bytes(out[:size])
