"""A store in a folder, which may be shared over NFS."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kbuild.store.backend import Backend, Stored
from kbuild.system.files import PendingFile, chunks_of, locked, sync_folder


class Folder(Backend):
    def __init__(self, path: Path) -> None:
        self._root = path
        self.location, self.url = str(path), path.as_uri().removesuffix("/") + "/"

    def stream(self, key: str) -> Iterator[bytes]:
        return chunks_of(self._root / key)

    def swap(self, key: str, data: bytes, expected: Stored | None) -> bool:
        with locked(self._root / ".lock"):
            if self.read(key) != expected:
                return False
            self.upload(key, [data], len(data))
        return True

    def upload(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        with PendingFile(self._root / key) as pending:
            pending.file.writelines(chunks)
            pending.commit()
        sync_folder(pending.path.parent)  # After a power cut, no catalog may name a file that is not there.

    def keys(self) -> Iterator[str]:
        for parent, _, names in os.walk(self._root):
            yield from (str(Path(parent, name).relative_to(self._root)) for name in names if name[0] != ".")
