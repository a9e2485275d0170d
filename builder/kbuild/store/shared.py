"""A cache that machines share through a store. It can save work, and its faults can never fail a build."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from kbuild.errors import FailedError, KbuildError, UsageError, explained
from kbuild.model.events import Listener, Notice
from kbuild.model.forms import Sha256
from kbuild.store.backend import attempts, checked
from kbuild.store.choose import backend_for
from kbuild.store.folder import Folder
from kbuild.system.files import PendingFile, chunks_of, sealed, unsealed

# No channel can have this name, so the cache may lie in a store of wheels. The number is the layout's version.
_PREFIX = "_cache/1"


class Blob(Struct, frozen=True):
    sha256: Sha256
    size: int


class _DamagedError(Exception):
    pass


class SharedCache:
    """Blobs are named by their hashes. Records name blobs, and are written after them."""

    def __init__(self, url: str | os.PathLike[str], read_only: bool, notify: Listener) -> None:
        try:
            self._backend = backend_for(url)
        except UsageError as error:
            raise UsageError(error.message, where="--shared-cache", fix=error.fix) from None
        self.is_folder = isinstance(self._backend, Folder)
        self.url = self._backend.location if self.is_folder else os.fspath(url)
        self.writable, self._readable = self._backend.writable and not read_only, True
        self._notify, self._said, self._lock = notify, set[str](), threading.Lock()
        if self.is_folder and not self.writable and not Path(self.url).is_dir():
            self._warn("cannot be read, and is left out: there is no such folder")

    def record(self, name: str) -> bytes | None:
        if self._readable:
            with self._reading():
                if stored := self._backend.read(f"{_PREFIX}/{name}"):
                    if (data := unsealed(name, stored.data)) is None:
                        raise _DamagedError
                    return data
        return None

    def fetch(self, blob: Blob, target: Path) -> bool:
        """A blob that is missing has expired, which is no fault."""
        if self._readable:
            with self._reading(), contextlib.suppress(FileNotFoundError), PendingFile(target) as pending:
                chunks = self._backend.stream(f"{_PREFIX}/blobs/{blob.sha256}")
                pending.file.writelines(checked(chunks, blob.sha256, blob.size, _DamagedError()))
                pending.commit()
                return True
        return False

    def send(self, blob: Blob, path: Path) -> None:
        if self.writable:
            with self._writing():
                changed = FailedError(f"{path.name} changed after it was hashed")
                chunks = checked(chunks_of(path), blob.sha256, blob.size, changed)
                self._backend.upload(f"{_PREFIX}/blobs/{blob.sha256}", chunks, blob.size)

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        if self.writable:
            with self._writing():
                for _ in attempts(5, 0.1, 1):
                    stored = self._backend.read(f"{_PREFIX}/{name}")
                    data = sealed(name, change(unsealed(name, stored.data) if stored else None))
                    if self._backend.swap(f"{_PREFIX}/{name}", data, stored):
                        return

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DamagedError:
            self._warn("has a file that does not match its hash, which is left out")
        except (KbuildError, OSError) as error:
            self._readable = self.writable = False  # Each further try would wait as long.
            self._warn(f"cannot be read, and is left out: {_cause(error)}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (KbuildError, OSError) as error:
            self.writable = False
            self._warn(f"cannot be written (see --shared-cache-read-only): {_cause(error)}")

    def _warn(self, text: str) -> None:
        with self._lock:
            if (kind := text.partition(":")[0]) not in self._said:
                self._said.add(kind)
                self._notify(Notice(f"the shared cache {self._backend.location} {text}", warning=True))


def _cause(error: KbuildError | OSError) -> str:
    known = explained(error)
    return "; ".join(filter(None, [known.message, known.fix]))
