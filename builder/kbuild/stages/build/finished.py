"""The cache of finished cells, by the digest of their inputs. What comes out of it is hashed first."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kbuild.model.manifest import Manifest
from kbuild.stages.build.job import Job
from kbuild.system import cache
from kbuild.system.files import CHUNK, PendingFile, sha256_file, write_atomic

_INDEX = "cell"


@contextlib.contextmanager
def find(job: Job) -> Iterator[tuple[Manifest, dict[str, Path]] | None]:
    """The cell's manifest, and its files by name. None where the entry is absent or damaged."""
    with cache.using("cells", job.key) as entry:
        yield _read(entry)


def _read(entry: Path) -> tuple[Manifest, dict[str, Path]] | None:
    try:
        checksum, _, data = (entry / _INDEX).read_bytes().partition(b"\n")
        if checksum != _checksum(entry.name, data):
            return None
        manifest = msgspec.json.decode(data, type=Manifest)
        files = {each.file: entry / each.sha256 for each in (manifest.wheel, manifest.symbols) if each}
        return (manifest, files) if all(sha256_file(path) == path.name for path in files.values()) else None
    except OSError:
        return None


def store(job: Job, manifest: Manifest, files: dict[str, Path]) -> None:
    """Files are named by their hashes and the index comes last, so no order of writers can mislead a reader."""
    with cache.using("cells", job.key) as entry:
        for artifact in filter(None, (manifest.wheel, manifest.symbols)):
            with PendingFile(entry / artifact.sha256) as pending, files[artifact.file].open("rb") as source:
                shutil.copyfileobj(source, pending.file, CHUNK)
                pending.commit()
        data = msgspec.json.encode(manifest)
        write_atomic(entry / _INDEX, _checksum(entry.name, data) + b"\n" + data)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).hexdigest().encode()
