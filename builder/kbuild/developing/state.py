"""Remembers the last `develop`, so that the next one can tell at once that nothing has changed.

This module loads none of the build's code, which would take longer than the rest of such a run.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from kbuild.model.diagnostics import Diagnostic
from kbuild.system import cache

# With the options, these decide which project, interpreter and GPU a run is for.
_VARIABLES = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_VISIBLE_DEVICES")
# These come and go in a project's folders without changing its sources.
_PASSING = ("__pycache__", "compile_commands.json", "dist")

Snapshot = dict[str, str]


class DevelopOptions(Struct, frozen=True, kw_only=True):
    recipe: str | None
    sm: tuple[str, ...]
    cuda: tuple[str, ...]
    torch: tuple[str, ...]
    python: str | None
    runner: str | None
    profile: str
    env: dict[str, str]


class DevelopReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    changed: bool  # This is false if nothing had to be done.
    name: str
    version: str
    cell: str
    python: str
    compile_commands: str
    compiled: tuple[str, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()


class State(Struct, frozen=True):
    report: DevelopReport
    snapshot: Snapshot


def snapshot_of(paths: Iterable[str | Path]) -> Snapshot:
    """A file is described by its times, among them one that no program can set, and a folder by the names in it."""
    return {os.fspath(path): _describe(os.fspath(path)) for path in paths}


def has_changed(snapshot: Mapping[str, str]) -> bool:
    return any(_describe(path) != before for path, before in snapshot.items())


def _describe(path: str) -> str:
    try:
        status = Path(path).stat()
        if not Path(path).is_dir():
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        names = [name for name in os.listdir(path) if not name.startswith(".") and not name.endswith("~")]  # noqa: PTH208
    except OSError:
        return "absent"
    return hashlib.sha256(os.fsencode("/".join(sorted(set(names).difference(_PASSING))))).hexdigest()


def recall(options: DevelopOptions) -> State | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(_path(options).read_bytes(), type=State)
    return None


def remember(options: DevelopOptions, state: State) -> None:
    with contextlib.suppress(OSError, UnicodeEncodeError):  # The next run then only takes longer.
        _path(options).parent.mkdir(parents=True, exist_ok=True)
        _path(options).write_bytes(msgspec.msgpack.encode(state))


def _path(options: DevelopOptions) -> Path:
    request = (options, Path.cwd(), __file__, [os.environ.get(name) for name in _VARIABLES])
    return cache.entry_path("projects", "develop") / hashlib.sha256(ascii(request).encode()).hexdigest()[:24]
