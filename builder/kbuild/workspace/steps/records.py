"""Keeps the results of steps and of whole compiles, on this machine and in the shared cache."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import msgspec
import zstandard
from msgspec import Struct

from kbuild.store.shared import Blob, SharedCache
from kbuild.system.files import locked, sealed, sha256_bytes, unsealed
from kbuild.workspace.steps.inputs import Inputs

Origin = Literal["local", "shared"]

_RECORDS_PER_KEY = 4  # A few branches can then share a cache without pushing each other out.
_MOST_BYTES = 20_000_000_000
_SECONDS_BETWEEN_TRIMS = 3600


class Record(Struct, frozen=True, kw_only=True):
    """A result that holds for as long as each of its inputs has the same state."""

    inputs: Inputs
    outputs: dict[str, Blob]  # Each blob is compressed with zstd.
    messages: bytes
    cpu_seconds: float  # What it cost to make.


class Result(Struct, frozen=True, kw_only=True):
    record: Record
    outputs: dict[str, bytes]
    origin: Origin


class StepCache:
    """A damaged, full or unreachable cache only costs time."""

    def __init__(self, folder: Path, shared: SharedCache | None) -> None:
        self._folder = folder
        self._shared = shared
        folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def alone_with(self, key: str, cancel: threading.Event) -> Iterator[None]:
        """Wait for any cell or process that is working on the same key, so that its result is found afterwards."""
        lock = self._folder / f"{key}.lock"
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):
                held.enter_context(locked(lock, cancel=cancel))
                held.callback(lock.unlink, missing_ok=True)
            yield

    def records(self, key: str) -> list[Record]:
        """This machine's records for a key, the newest first."""
        return _decode(self._read(key))

    def find(self, key: str, holds: Callable[[Inputs], bool]) -> Result | None:
        for record in self.records(key):
            if holds(record.inputs) and (outputs := self._outputs(record)) is not None:
                self._share(key, record, only_if_absent=True)
                return Result(record=record, outputs=outputs, origin="local")
        for record in _decode(self._shared.record(f"steps/{key}")) if self._shared else ():
            if holds(record.inputs) and self._download(record) and (outputs := self._outputs(record)) is not None:
                self._write(key, _with(record, self._read(key)))
                return Result(record=record, outputs=outputs, origin="shared")
        return None

    def keep(self, key: str, inputs: Inputs, outputs: Mapping[str, bytes], messages: bytes, cpu_seconds: float) -> None:
        blobs = {}
        for name, data in outputs.items():
            compressed = zstandard.compress(data, 1)
            blobs[name] = Blob(sha256_bytes(compressed), len(compressed))
            self._replace(blobs[name].sha256, compressed)
        record = Record(inputs=inputs, outputs=blobs, messages=messages, cpu_seconds=cpu_seconds)
        self._write(key, _with(record, self._read(key)))
        self._share(key, record, only_if_absent=False)

    def swap_note(self, name: str, note: bytes) -> bytes | None:
        """Keep a few bytes on this machine, and return those that were kept under that name before."""
        earlier = self._read(name)
        if earlier != note:
            self._write(name, note)
        return earlier

    def trim(self, most_bytes: int = _MOST_BYTES) -> None:
        """Remove the least recently used files, if that has not been done for a while."""
        mark = self._folder.with_suffix(".trimmed")
        with contextlib.suppress(OSError):
            if mark.exists() and time.time() - mark.stat().st_mtime < _SECONDS_BETWEEN_TRIMS:
                return
            mark.touch()
            size = 0
            for status, path in sorted(_statuses(self._folder), key=lambda pair: -pair[0].st_mtime):
                size += status.st_size
                if size > most_bytes:
                    path.unlink(missing_ok=True)

    def _outputs(self, record: Record) -> dict[str, bytes] | None:
        outputs = {}
        for name, blob in record.outputs.items():
            compressed = self._use(blob.sha256)
            if compressed is None or sha256_bytes(compressed) != blob.sha256:
                return None
            outputs[name] = zstandard.decompress(compressed)
        return outputs

    def _download(self, record: Record) -> bool:
        shared = self._shared
        return shared is not None and all(
            shared.fetch(blob, self._folder / blob.sha256) for blob in record.outputs.values()
        )

    def _share(self, key: str, record: Record, *, only_if_absent: bool) -> None:
        shared = self._shared
        if shared is None or not shared.writable:
            return
        if only_if_absent and record in _decode(shared.record(f"steps/{key}")):
            return
        if all((self._folder / blob.sha256).exists() for blob in record.outputs.values()):
            for blob in record.outputs.values():
                shared.send(blob, self._folder / blob.sha256)
            shared.update(f"steps/{key}", lambda stored: _with(record, stored))

    def _use(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            os.utime(self._folder / name)
            return (self._folder / name).read_bytes()
        return None

    def _read(self, name: str) -> bytes | None:
        return unsealed(name, self._use(name) or b"")

    def _write(self, name: str, data: bytes) -> None:
        self._replace(name, sealed(name, data))

    def _replace(self, name: str, data: bytes) -> None:
        """This does not wait for the disk, because every file here is checked against a hash when it is read."""
        partial = self._folder / f"{name}.{os.urandom(4).hex()}"
        try:
            partial.write_bytes(data)
            partial.replace(self._folder / name)
        except OSError:
            partial.unlink(missing_ok=True)


def _statuses(folder: Path) -> Iterator[tuple[os.stat_result, Path]]:
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another build may rename it meanwhile.
            yield path.stat(), path


def _decode(data: bytes | None) -> list[Record]:
    try:
        return msgspec.json.decode(data or b"[]", type=list[Record])
    except msgspec.DecodeError:
        return []


def _with(record: Record, stored: bytes | None) -> bytes:
    others = [other for other in _decode(stored) if other.inputs != record.inputs]
    return msgspec.json.encode([record, *others][:_RECORDS_PER_KEY])
