"""Gives a build its third-party sources, and reads back which ones CMake asked for."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from kbuild.errors import UsageError
from kbuild.model.lock import LockedSource, Origin
from kbuild.recipe.sources import LOCAL_SOURCES, Sources, exclusions
from kbuild.recipe.third_party import Wanted
from kbuild.system.files import link_or_copy, remove_tree, sha256_bytes
from kbuild.workspace.job import Job

# shipped/KbuildSources.cmake uses these names too.
FOLDER = "sources"
_SERVED = "served.txt"
_DECLARATION = "declaration.txt"


class IncompleteLockError(UsageError):
    """The build has asked for something that can be added to the lock."""

    def __init__(self, job: Job, what: str) -> None:
        fix = "run `kbuild lock`, and commit the result"
        super().__init__(f"the build asks for {what}, which the lock lacks", where=job.project.lock_path, fix=fix)


def with_placed_sources(job: Job, trees: Mapping[LockedSource, Sources]) -> Sources:
    """The job's sources, with each locked source that has a place among them."""
    sources = job.sources
    left_out = exclusions(job.project)
    for locked in sorted(trees, key=lambda locked: locked.at or ""):
        if locked.at:
            sources = sources.with_tree(locked.at, trees[locked], lambda name: not left_out.match_file(name))
    return sources


def key_of(locked: LockedSource) -> str:
    """CMake finds a source by the hash of its declaration, or of its name if the recipe gives it."""
    return locked.declaration or _name_key(locked.name)


def _name_key(name: str) -> str:
    return sha256_bytes(name.lower().encode())


def provide_named_sources(job: Job, trees: Mapping[LockedSource, Sources], tools: Path) -> None:
    """Put each source that has no `at` into the tools folder, under its hash and its key."""
    folder = tools / FOLDER
    folder.mkdir(exist_ok=True)
    contents = {f"files-{locked.sha256}": tree for locked, tree in trees.items() if not locked.at}
    for path in folder.iterdir():
        if path.name not in contents:
            remove_tree(path)
    for name, tree in contents.items():
        if not (folder / name).exists():
            shutil.copytree(tree.folder, folder / "partial", copy_function=link_or_copy)
            (folder / "partial").rename(folder / name)
    for locked in job.lock.sources if job.lock else ():
        if not locked.at:
            (folder / key_of(locked)).symlink_to(f"files-{locked.sha256}")
    for name, source in job.recipe.sources.items():
        if source.path and not source.at:
            (folder / _name_key(name)).symlink_to(f"../../src/{LOCAL_SOURCES}{name}")


def used_sources(job: Job, build: Path) -> list[LockedSource]:
    """The lock holds the sources of all cells, and a cell's CMake may ask for only some of them."""
    served = _read(build / _SERVED).split()
    return [locked for locked in (job.lock.sources if job.lock else ()) if locked.at or key_of(locked) in served]


def missing_source(build: Path) -> Wanted | None:
    """The declaration at which CMake stopped, because the lock has no source for it."""
    text = _read(build / _DECLARATION)
    if text.count("\n") != 5:
        return None
    name, kind, location, detail, option = text.split("\n")[:5]
    if kind == "git":
        submodules = None if option == "*" else tuple(filter(None, option.split(";")))
        origin = Origin(kind="git", location=location, rev=detail or "master", submodules=submodules)
    else:
        origin = Origin(kind="url", location=location, checksum=detail, unpack=bool(option))
    return Wanted(name=name, declaration=sha256_bytes(text.encode()), origin=origin)


def _read(path: Path) -> str:
    return "" if path.is_symlink() or not path.is_file() else path.read_text(errors="replace")


def declares_sources(sources: Sources) -> bool:
    """Whether the project's CMake might ask for third-party sources."""
    names = [name for name in sources.files if name.endswith((".txt", ".cmake"))]
    return any(
        re.search(rb"(?im)^[^#\n]*\b(FetchContent|CPM)\w*\s*[()]", sources.path(name).read_bytes()) for name in names
    )
