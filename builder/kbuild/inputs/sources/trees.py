"""Pins a third-party source by the hash of its files, and keeps those files in the cache under that hash."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from kbuild.errors import FailedError, KbuildError, UsageError
from kbuild.inputs.sites import DISTRUST
from kbuild.inputs.sources.archives import MOST_BYTES, TOO_LARGE_FIX, fetch_url
from kbuild.inputs.sources.git import fetch_git
from kbuild.inputs.sources.packages import fetch_conda, fetch_pypi
from kbuild.model.events import Listener, Progress
from kbuild.model.forms import format_size
from kbuild.model.lock import LockedSource, Origin
from kbuild.recipe.sources import MOST_FILES, SourceFile, Sources, describe_files, is_within
from kbuild.recipe.third_party import Wanted
from kbuild.system import cache

# A fetcher fills an empty folder, and returns the fields of `LockedSource` that say what it fetched. If it is given
# an earlier pin, it fetches exactly that.
Fetcher = Callable[[Origin, LockedSource | None, Path], dict[str, Any]]
FETCHERS: dict[str, Fetcher] = {"git": fetch_git, "url": fetch_url, "pypi": fetch_pypi, "conda": fetch_conda}

_TREE = "tree"
_INDEX = "files.json"


def pin_source(wanted: Wanted, earlier: LockedSource | None, notify: Listener) -> LockedSource:
    """`earlier` pins the same origin with other `paths`. Its commit or version is kept."""
    with cache.using("downloads", "sources") as downloads:
        downloads.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=downloads) as scratch:
            pins, tree = _fetch(wanted.name, wanted.origin, earlier, Path(scratch), notify)
            # The files stay in the cache, where the first build finds them.
            with cache.filled("sources", tree.digest, lambda entry: _move_files(Path(scratch), entry), notify):
                pass
    return LockedSource(
        name=wanted.name, at=wanted.at, declaration=wanted.declaration, origin=wanted.origin, sha256=tree.digest, **pins
    )


@contextlib.contextmanager
def cached_source(locked: LockedSource, notify: Listener) -> Iterator[Sources]:
    def download(entry: Path) -> None:
        _, tree = _fetch(locked.name, locked.origin, locked, entry, notify)
        if tree.digest != locked.sha256:
            raise FailedError(f"the files of {locked.pin} do not have the lock's sha256", fix=DISTRUST)

    with cache.filled("sources", locked.sha256, download, notify) as entry:
        yield Sources(entry / _TREE, msgspec.json.decode((entry / _INDEX).read_bytes(), type=dict[str, SourceFile]))


def _move_files(folder: Path, entry: Path) -> None:
    for path in folder.iterdir():
        shutil.move(path, entry)


def _fetch(
    name: str, origin: Origin, pinned: LockedSource | None, folder: Path, notify: Listener
) -> tuple[dict[str, Any], Sources]:
    """Write the tree and the list of its files into `folder`."""
    task = f"the source {name}"
    notify(Progress(task, "fetching"))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        raw = Path(scratch, "raw").resolve()
        raw.mkdir()
        try:
            pins = FETCHERS[origin.kind](origin, pinned, raw)
        except KbuildError as error:
            # The fetchers do not know the name, which the user needs in order to write a table for the source.
            error.where = error.where or task
            raise
        files = _kept_files(name, origin, raw)
        (folder / _TREE).mkdir()
        for file, path in files.items():
            copy = folder / _TREE / file
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
            copy.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
    tree = describe_files(folder / _TREE, files)
    (folder / _INDEX).write_bytes(msgspec.json.encode(tree.files))
    notify(Progress(task, "fetched", finished=True))
    return pins, tree


def _kept_files(source: str, origin: Origin, raw: Path) -> dict[str, Path]:
    """A link becomes a copy of what it leads to. One that leads out of the source, or to its own parent, is dropped."""
    files = {}
    size = 0
    top = (raw / origin.subdirectory).resolve()
    folders: list[tuple[str, Path, tuple[Path, ...]]] = []
    if top.is_dir() and top.is_relative_to(raw):
        folders.append(("", top, (top,)))
    for count, (prefix, folder, parents) in enumerate(folders):  # The list grows as folders are found.
        for entry in folder.iterdir():
            name = prefix + entry.name
            real = Path(os.path.realpath(entry))
            if not real.is_relative_to(raw) or not name.isprintable():
                continue
            if real.is_dir() and not any(parent.is_relative_to(real) for parent in parents):
                folders.append((f"{name}/", real, (*parents, real)))
            elif real.is_file() and is_within(name, origin.paths):
                files[name] = real
                size += real.stat().st_size
        if count + len(files) > MOST_FILES or size > MOST_BYTES:
            message = f"the source {source} holds over {format_size(MOST_BYTES)} or {MOST_FILES} files"
            raise UsageError(message, fix=TOO_LARGE_FIX)
    for path in origin.paths or ([""] if origin.subdirectory else []):
        if not any(is_within(name, [path] if path else []) for name in files):
            missing = f"{origin.subdirectory}/{path}".strip("/")
            raise UsageError(f"the source {source} has no {missing}", fix="correct its table in the recipe's [sources]")
    return files
