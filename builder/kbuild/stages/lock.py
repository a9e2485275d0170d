"""Lock: pin every file of the toolchain, and torch, by sha256."""

from collections.abc import Sequence

from msgspec import Struct, structs

from kbuild.errors import UsageError
from kbuild.model.cells import Cell, Selection, plan_cells, sandbox_python
from kbuild.model.events import Listener, Notice, Progress, ignore
from kbuild.model.lock import LOCK_VERSION, CellLock, Lock
from kbuild.model.versions import major
from kbuild.recipe.load import Project, load_project
from kbuild.recipe.lockfile import lock_for, read_lock, requirements_for, toolchain_for, torch_for, write_lock
from kbuild.stages.plan import PathLike
from kbuild.system.files import locked


class LockReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    file: str
    changed: bool
    toolchains: int
    packages: int


def lock(recipe: PathLike | None = None, *, upgrade: bool = False, notify: Listener = ignore) -> LockReport:
    """Write the lock beside the recipe. What it pins already stays as it is, unless `upgrade`."""
    project = load_project(recipe)
    cells = plan_cells(project.recipe, Selection())
    before = project.lock_path.read_bytes() if project.lock_path.exists() else None
    old = Lock(schema_version=LOCK_VERSION) if upgrade else read_lock(project.lock_path)
    complete = _extended(old, project, cells, notify)
    used = [each for cell in cells if (each := lock_for(complete, project, cell))]
    # Where the recipe leaves the CPU to the machine, a colleague's entries are not stale.
    cpus = {cell.cpu for cell in cells}
    new = Lock(
        schema_version=LOCK_VERSION,
        toolchains=tuple(t for t in complete.toolchains if t.cpu not in cpus or any(t is u.toolchain for u in used)),
        torches=tuple(t for t in complete.torches if t.cpu not in cpus or any(t is u.torch for u in used)),
        requirements=tuple(
            r for r in complete.requirements if r.cpu not in cpus or any(r is u.requirements for u in used)
        ),
    )
    if new != old:
        write_lock(project.lock_path, new)
    return LockReport(
        file=str(project.lock_path),
        changed=project.lock_path.read_bytes() != before,
        toolchains=len(new.toolchains),
        packages=len({package.sha256 for each in new.toolchains for package in (*each.packages, *each.baseline)}),
    )


def locks_for(project: Project, cells: Sequence[Cell], *, frozen: bool, notify: Listener) -> dict[Cell, CellLock]:
    """Each cell's part of the lock. What is missing is added, unless `frozen`."""
    current = read_lock(project.lock_path)
    if missing := [cell for cell in cells if lock_for(current, project, cell) is None]:
        if frozen:
            state = (
                f"does not cover {missing[0].id} as the recipe has it" if project.lock_path.exists() else "is missing"
            )
            raise UsageError(
                f"the lock {state}", where=project.lock_path, fix="run `kbuild lock`, and commit the result"
            )
        with locked(project.lock_path.parent):
            current = _extended(read_lock(project.lock_path), project, missing, notify)
            write_lock(project.lock_path, current)
        notify(Notice(f"wrote {project.lock_path}: commit it, so that every build uses the same toolchain"))
    return {cell: each for cell in cells if (each := lock_for(current, project, cell))}


def _extended(current: Lock, project: Project, cells: Sequence[Cell], notify: Listener) -> Lock:
    from kbuild.toolchain.compilers import lock_toolchain
    from kbuild.toolchain.requirements import lock_requirements
    from kbuild.toolchain.torch_lock import lock_torch, wheel_for

    for cell in cells:
        python = sandbox_python(project.recipe, cell)
        if toolchain_for(current, project.recipe, cell) is None:
            task = f"CUDA {cell.cuda} for {cell.cpu}"
            notify(Progress(task, "solving"))
            toolchain = lock_toolchain(cell, python, project.recipe.build.headers)
            current = structs.replace(current, toolchains=(*current.toolchains, toolchain))
            notify(Progress(task, f"locked {len(toolchain.packages)} packages", finished=True))
        if (torch := torch_for(current, cell)) is None:
            task = f"torch {cell.torch} for {cell.cpu}"
            notify(Progress(task, "resolving"))
            torch = lock_torch(cell)
            current = structs.replace(current, torches=(*current.torches, torch))
            notify(Progress(task, f"locked its CUDA {torch.built_for} build", finished=True))
            if not python and major(torch.built_for) != major(cell.cuda):
                text = f"its headers serve CUDA {cell.cuda} too, but `kbuild test` will need a torch to borrow"
                notify(Notice(f"torch {cell.torch} is locked for CUDA {torch.built_for}: {text}", warning=True))
        wheel_for(torch, cell, python)  # Refuses a pair that has no wheel, while nothing is written yet.
        if python and project.recipe.runs_python and requirements_for(current, project, cell) is None:
            task = f"the build's requirements for Python {python}"
            notify(Progress(task, "resolving"))
            requirements = lock_requirements(project.build_requires, python, torch)
            current = structs.replace(current, requirements=(*current.requirements, requirements))
            notify(Progress(task, f"locked {len(requirements.packages)} packages", finished=True))
    return current
