"""Decides whether the last build's CMake folder can be used again, and takes it back to how CMake left it."""

import os
import posixpath
import re
import stat
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from kbuild.model import sandbox as paths
from kbuild.recipe.sources import LOCAL_SOURCES
from kbuild.system.files import remove_tree, write_atomic
from kbuild.workspace.steps.trace import Trace
from kbuild.workspace.workspace import CONFIGURED, Workspace

# With these commands, CMake can learn about a file without opening it under its own name.
_BEYOND_THE_TRACE = re.compile(rb"(?i)execute_process|exec_program|file\s*\(\s*(SIZE|CREATE_LINK)")


class _Configuration(Struct, frozen=True):
    key: str  # This covers the names of all sources, so it changes when a file is added or removed.
    read: dict[str, str]  # The hash of each source that CMake read.
    made: dict[bytes, tuple[int, int] | None]  # The size and time of each file in the build folder. A folder has None.


def remember(workspace: Workspace, key: str, read: Iterable[str]) -> None:
    hashes = {name: workspace.sources.files[name].sha256 for name in read}
    configuration = _Configuration(key, hashes, _contents(workspace.build_folder))
    write_atomic(workspace.folder / CONFIGURED, msgspec.msgpack.encode(configuration))


def restore(workspace: Workspace, key: str) -> bool:
    """Return whether the build folder is now as CMake would make it."""
    try:
        last = msgspec.msgpack.decode((workspace.folder / CONFIGURED).read_bytes(), type=_Configuration)
    except (OSError, msgspec.DecodeError):
        return False
    files = workspace.sources.files
    if last.key != key or any(files[name].sha256 != sha256 for name, sha256 in last.read.items()):
        return False
    if not workspace.job.hermetic:  # The host's compilers have no cache, so Ninja decides what to compile again.
        return (workspace.build_folder / "cmake/build.ninja").exists()
    contents = _contents(workspace.build_folder)
    if not last.made.items() <= contents.items():
        return False
    # Ninja knows only the headers that a compiler found. So it is made to run everything, and the cache answers it.
    for name in sorted(contents.keys() - last.made.keys()):
        remove_tree(workspace.build_folder / os.fsdecode(name))
    return True


def sources_read(workspace: Workspace, trace: Trace | None) -> set[str]:
    sources = workspace.sources
    top = f"{workspace.path(paths.SOURCES)}/"
    opened = map(posixpath.normpath, trace.opened if trace else ())
    read = {path.removeprefix(top) for path in opened} & sources.files.keys()
    is_whole = f"{workspace.job.project.prefix}CMakeLists.txt" in read
    if not is_whole or any(_BEYOND_THE_TRACE.search(sources.path(name).read_bytes()) for name in read):
        return set(sources.files)
    # CMake reaches these through a link, so the trace has them under another name.
    return read | {name for name in sources.files if name.startswith(LOCAL_SOURCES)}


def _contents(folder: Path) -> dict[bytes, tuple[int, int] | None]:
    found: dict[bytes, tuple[int, int] | None] = {}
    top = os.fsencode(folder)
    for parent, folders, files in os.walk(top):
        for name in (*folders, *files):
            path = parent + b"/" + name
            status = os.lstat(path)
            found[path[len(top) + 1 :]] = None if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)
    return found
