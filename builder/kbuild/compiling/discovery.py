"""Finds what a project asks for only while it runs: FetchContent and CPM sources, and its backend's requirements.

Reading CMake files cannot tell that, because declarations hold variables and stand under conditions. So the project
configures in the sandbox until it meets something that the lock lacks. kbuild pins that outside, and tries again.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from kbuild.backends.choose import backend_of
from kbuild.compiling.report import CellResult
from kbuild.errors import FailedError, KbuildError
from kbuild.model.cells import Cell, Selection, with_family_settings
from kbuild.model.events import Listener, Notice, Progress, ignore, warn_of
from kbuild.model.lock import Lock
from kbuild.planning.jobs import plan_jobs
from kbuild.planning.matrix import plan_cells
from kbuild.planning.sources import pin_sources
from kbuild.recipe.lockfile import read_lock, write_lock
from kbuild.recipe.project import Project
from kbuild.recipe.third_party import with_recipe_overrides
from kbuild.runners.choose import RunnerChoice
from kbuild.system.files import locked
from kbuild.workspace.budget import machine_budget
from kbuild.workspace.fingerprint import digest_of
from kbuild.workspace.job import Job
from kbuild.workspace.third_party import (
    IncompleteLockError,
    declares_sources,
    key_of,
    missing_source,
    used_sources,
    with_placed_sources,
)
from kbuild.workspace.tools import ToolchainPool
from kbuild.workspace.workspace import Session, Workspace, open_workspace

_MOST_ROUNDS = 200


class _StoppedError(Exception):
    """The project could not be configured to the end, for a reason that is not in the lock."""


def complete_lock(project: Project, runner: RunnerChoice, notify: Listener) -> None:
    """The lock must already cover the recipe. Declared sources that no cell asks for any longer are dropped."""
    used: set[str] = set()
    is_whole = True
    for cell in {_kind_of(project, cell): cell for cell in reversed(plan_cells(project.recipe, Selection()))}.values():
        try:
            used |= _complete_for_cell(project, cell, runner, notify)
        except _StoppedError as error:
            is_whole = False
            warn_of(f"{cell.id} cannot be configured, so the lock may be incomplete", error, notify)
    if not is_whole:
        return

    def without_unused(lock: Lock) -> Lock:
        kept = [entry for entry in lock.sources if entry.declaration is None or entry.declaration in used]
        return structs.replace(lock, sources=tuple(kept))

    _change_lock(project, without_unused)
    _warn_of_idle_tables(project, used, notify)


def _warn_of_idle_tables(project: Project, used: set[str], notify: Listener) -> None:
    pinned = read_lock(project.lock_path).sources
    names = {entry.name.lower() for entry in pinned if key_of(entry) in used}
    for name, source in project.recipe.sources.items():
        if source.path:
            continue
        if source.at and source.at not in {entry.at for entry in pinned}:
            text = (
                f"sources.{name} has no effect: it says nowhere to fetch from, and {source.at} is no pinned submodule"
            )
            notify(Notice(text, warning=True))
        elif not source.at and name.lower() not in names:
            text = f"the project's CMake never asks for a source named {name}. Correct the name, or give it `at`"
            notify(Notice(text, warning=True))


def complete_for_failed(jobs: Sequence[Job], results: Sequence[CellResult], notify: Listener) -> bool:
    """Pin the missing inputs that made these builds fail. Returns whether the lock changed."""
    failed = [job for job, result in zip(jobs, results, strict=True) if result.lock_incomplete]
    if not failed:
        return False
    project = failed[0].project
    before = read_lock(project.lock_path)
    for job in {_kind_of(project, job.cell): job for job in failed}.values():
        with contextlib.suppress(_StoppedError):  # The build that follows reports that error in full.
            _complete_for_cell(project, job.cell, job.runner, notify)
    if read_lock(project.lock_path) == before:
        return False
    notify(Notice(f"wrote {project.lock_path}: commit it, so that every build uses the same sources"))
    return True


def _kind_of(project: Project, cell: Cell) -> str:
    """Cells of one kind are taken to ask for the same things. If one asks for more, its build says so."""
    build = with_family_settings(project.recipe, cell).build
    # Requirements are locked for each cell whatever its GPUs are, so each such group of cells is asked separately.
    without_gpus = structs.replace(cell, sm="", families=(), archs=(), ptx=())
    entry = without_gpus if project.declared.may_add_requirements else None
    return digest_of(cell.cuda, cell.cpu, build.env, build.defines, entry)


def _complete_for_cell(project: Project, cell: Cell, runner: RunnerChoice, notify: Listener) -> set[str]:
    """Return the keys of the sources that the cell's CMake asks for."""
    selection = Selection(sm=[cell.sm], cpu=[cell.cpu], ids=[cell.id], profile=cell.profile)
    for _ in range(_MOST_ROUNDS):
        (job,) = plan_jobs(project, selection, runner, ignore, locked=True)
        with ToolchainPool(notify) as toolchains:
            declares = declares_sources(with_placed_sources(job, toolchains.fetch_sources(job)))
            if not declares and not project.declared.may_add_requirements:
                return set()
            with _workspace(job, toolchains, notify) as workspace:
                if not _pin_requirements(workspace) and not (declares and _pin_next_source(workspace)):
                    return set(map(key_of, used_sources(job, workspace.build_folder))) if declares else set()
    raise FailedError(f"the project still asks for more after {_MOST_ROUNDS} sources", fix="name them under [sources]")


@contextlib.contextmanager
def _workspace(job: Job, toolchains: ToolchainPool, notify: Listener) -> Iterator[Workspace]:
    try:
        tools = toolchains.tools_for(job)
    except KbuildError as error:
        raise _StoppedError(error) from None
    session = Session(budget=machine_budget(), notify=notify)
    writable = backend_of(job.recipe).writes_to_sources
    try:
        with open_workspace(job, tools, session, log="lock.log", writable_sources=writable) as workspace:
            workspace.progress("asking the project what it needs")
            yield workspace
    finally:
        notify(Progress(job.cell.id, finished=True))


def _pin_requirements(workspace: Workspace) -> bool:
    """Return whether the backend asked for anything new."""
    job = workspace.job
    try:
        unmet = job.unmet(backend_of(job.recipe).added_requirements(workspace))
    except FailedError as error:
        raise _StoppedError(error) from None
    if not unmet:
        return False
    assert job.lock
    old = job.lock.requirements
    new = job.build_requirements.with_added(job.lock, unmet, workspace.session.notify)
    workspace.session.notify(Notice(f"pinned what the build backend asks for: {', '.join(unmet)}"))

    def with_new_entry(lock: Lock) -> Lock:
        return structs.replace(lock, requirements=tuple(new if entry == old else entry for entry in lock.requirements))

    _change_lock(job.project, with_new_entry)
    return True


def _pin_next_source(workspace: Workspace) -> bool:
    """Return whether CMake stopped at a source that the lock lacked."""
    project = workspace.job.project
    try:
        backend_of(project.recipe).configure_only(workspace)
    except IncompleteLockError:
        declared = missing_source(workspace.build_folder)
        wanted = declared and with_recipe_overrides(project, declared)
        assert wanted
        _change_lock(project, lambda lock: pin_sources(lock, project, workspace.session.notify, [wanted]))
        return True
    except FailedError as error:
        raise _StoppedError(error) from None
    return False


def _change_lock(project: Project, change: Callable[[Lock], Lock]) -> None:
    with locked(project.lock_path.parent):
        before = read_lock(project.lock_path)
        after = change(before)
        if after != before:
            write_lock(project.lock_path, after)
