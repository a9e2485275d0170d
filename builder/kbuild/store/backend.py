"""What every kind of store offers. A write is whole or absent, whenever its writer dies."""

import hashlib
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NoReturn

from msgspec import Struct

from kbuild.errors import FailedError, UsageError

MOST_DOCUMENT_BYTES = 256 << 20


class Stored(Struct, frozen=True):
    data: bytes
    version: object  # What `swap` takes.


class Backend(ABC):
    location: str  # Without credentials.
    url: str  # The same, ending in a slash.
    writable = True

    @abstractmethod
    def stream(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError."""

    def read(self, key: str) -> Stored | None:
        try:
            data = bounded(self.stream(key), key)
        except FileNotFoundError:
            return None
        return Stored(data, data)

    def sha256(self, key: str) -> str | None:
        digest = hashlib.sha256()
        try:
            for chunk in self.stream(key):
                digest.update(chunk)
        except FileNotFoundError:
            return None
        return digest.hexdigest()

    @abstractmethod
    def swap(self, key: str, data: bytes, expected: Stored | None) -> bool:
        """Write a small file if it is still as it was read, or still absent."""

    @abstractmethod
    def upload(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        """Write a file of any size. If `chunks` raises, nothing is written."""

    @abstractmethod
    def keys(self) -> Iterator[str]: ...

    def read_only(self) -> NoReturn:
        fix = "name the folder or bucket behind it. For an index server such as Artifactory, use --repository-url"
        raise UsageError(f"{self.location} is a web address, which can only be read", where="--store", fix=fix)

    def prove(self) -> None:  # noqa: B027
        """Raises unless `swap` can be trusted."""


def bounded(chunks: Iterable[bytes], key: str) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MOST_DOCUMENT_BYTES:
            raise FailedError(f"{key} is over {MOST_DOCUMENT_BYTES >> 20} MiB", fix="check that this is a kbuild store")
    return bytes(data)


def checked(chunks: Iterable[bytes], sha256: str, size: int, error: Exception) -> Iterator[bytes]:
    """The same chunks. The last is held back until the hash is known, so no reader gets all of wrong bytes."""
    digest, held, seen = hashlib.sha256(), b"", 0
    for chunk in chunks:
        if (seen := seen + len(chunk)) > size:
            raise error
        if held:
            yield held
        digest.update(held := chunk)
    if digest.hexdigest() != sha256:
        raise error
    yield held


def attempts(count: int, first_wait: float, longest_wait: float) -> Iterator[bool]:
    """Waits longer and longer between them, at random, so that rivals draw apart. Yields True for the last."""
    for attempt in range(count):
        if attempt:
            time.sleep(random.uniform(0.5, 1) * min(longest_wait, first_wait * 2 ** (attempt - 1)))
        yield attempt == count - 1
