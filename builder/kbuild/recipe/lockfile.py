"""The lock on disk."""

from pathlib import Path

import msgspec

from kbuild.errors import UsageError
from kbuild.formats.toml import TomlFile
from kbuild.model.cells import Cell, sandbox_python
from kbuild.model.lock import LOCK_VERSION, CellLock, Lock, LockedRequirements, LockedToolchain, LockedTorch
from kbuild.model.recipe import Recipe
from kbuild.recipe.load import Project
from kbuild.system.files import write_atomic

_HEADER = b"# Written by `kbuild lock`. Commit it, and do not edit it.\n"


def read_lock(path: Path) -> Lock:
    """An absent lock is an empty one."""
    if not path.exists():
        return Lock(schema_version=LOCK_VERSION)
    try:
        return TomlFile(path, "lock").decode(Lock, LOCK_VERSION)
    except UsageError as error:
        fix = "restore it from version control, or write a new one with `kbuild lock --upgrade`"
        raise UsageError(error.message, where=error.where, fix=fix) from None


def write_lock(path: Path, lock: Lock) -> None:
    write_atomic(path, _HEADER + msgspec.toml.encode(lock))


def toolchain_for(lock: Lock, recipe: Recipe, cell: Cell) -> LockedToolchain | None:
    wanted = (cell.cuda, cell.cpu, sandbox_python(recipe, cell), tuple(sorted(recipe.build.headers)))
    return next((each for each in lock.toolchains if (each.cuda, each.cpu, each.python, each.headers) == wanted), None)


def torch_for(lock: Lock, cell: Cell) -> LockedTorch | None:
    wanted = (cell.torch, cell.cuda, cell.cpu)
    return next((each for each in lock.torches if (each.version, each.cuda, each.cpu) == wanted), None)


def requirements_for(lock: Lock, project: Project, cell: Cell) -> LockedRequirements | None:
    wanted = (project.build_requires, sandbox_python(project.recipe, cell), cell.cpu, cell.torch)
    return next(
        (each for each in lock.requirements if (each.requires, each.python, each.cpu, each.torch) == wanted), None
    )


def lock_for(lock: Lock, project: Project, cell: Cell) -> CellLock | None:
    toolchain, torch = toolchain_for(lock, project.recipe, cell), torch_for(lock, cell)
    requirements = requirements_for(lock, project, cell) if project.recipe.runs_python else None
    whole = requirements or not project.recipe.runs_python
    return CellLock(toolchain, torch, requirements) if toolchain and torch and whole else None
