"""Build: from a recipe to checked wheels, each with its manifest and tests."""

import dataclasses
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import get_args

from msgspec import structs

from kbuild.cluster.connect import connected
from kbuild.errors import UsageError, suggestion
from kbuild.host.python import Interpreter, find_interpreter
from kbuild.model.cells import Selection, plan_cells
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.recipe import RunnerName
from kbuild.recipe.load import Project, load_project
from kbuild.recipe.sources import scan_sources
from kbuild.runners.choose import candidates
from kbuild.stages.build.job import Job
from kbuild.stages.build.pack import requirements
from kbuild.stages.build.pep517.environment import source_archs
from kbuild.stages.build.report import BuildReport
from kbuild.stages.build.settings import Settings
from kbuild.stages.build.tilelang.lowering import check_factories
from kbuild.stages.build.tools import host_recipe
from kbuild.stages.lock import locks_for
from kbuild.stages.plan import PathLike, Words, checked_env, select
from kbuild.store.shared import SharedCache
from kbuild.toolchain.index import install_wheel


def build(
    recipe: PathLike | None = None,
    *,
    sm: Words = (),
    cuda: Words = (),
    torch: Words = (),
    python_version: Words = (),
    cpu: Words = (),
    cell: Words = (),
    runner: str | None = None,
    python: PathLike | None = None,
    out: PathLike = "dist",
    jobs: int | None = None,
    nvcc_threads: int | None = None,
    memory: str | None = None,
    env: Mapping[str, str] | None = None,
    no_cache: bool = False,
    locked: bool = False,
    debug_symbols: bool = False,
    install: PathLike | None = None,
    shared_cache: PathLike | None = None,
    shared_cache_read_only: bool = False,
    ray: str | None = None,
    notify: Listener = ignore,
) -> BuildReport:
    """Build the selected cells. A cell that fails is in the report, and does not stop the others."""
    project = load_project(recipe, checked_env(env))
    target = find_interpreter(install) if install else None
    name, host_python = choose_runner(project, runner, python or install, given_python=python is not None)
    if host_python and ray is not None:
        raise UsageError("the host runner uses this machine's compilers", where="--ray", fix="use a container runner")
    if host_python and shared_cache is not None:
        notify(Notice("the host runner's work is never cached, so the shared cache is not used", warning=True))
    shared = None if shared_cache is None or host_python else SharedCache(shared_cache, shared_cache_read_only, notify)
    settings = Settings(project, name, out, jobs, nvcc_threads, memory, not no_cache, debug_symbols, shared)
    # A cluster may have every CPU of the matrix.
    cpus = cpu or (project.recipe.matrix.cpu if ray is not None and not target else ())
    selection = select(sm, cuda, torch, python_version or (target.short_version if target else ()), cpus, cell)
    work = plan_jobs(project, selection, host_python, locked=locked, one="--install" if target else None, notify=notify)

    with connected(ray, notify) as cluster:
        results = settings.run(work, cluster, notify, python=host_python)
    if target and (wheel := results[0].path):
        _install(Path(wheel), target, notify)
        return BuildReport(cells=tuple(results), installed=target.executable)
    return BuildReport(cells=tuple(results))


def choose_runner(
    project: Project, runner: str | None, python: PathLike | None, *, given_python: bool
) -> tuple[str, Interpreter | None]:
    """The runner's name, and for the host runner the interpreter whose torch it uses."""
    name = (runner or project.recipe.build.runner).lower()
    if name not in get_args(RunnerName):
        raise UsageError(f"there is no runner '{name}'", fix=suggestion(name, get_args(RunnerName)))
    candidates(name, project.recipe.build.image)
    if name != "host" and given_python:
        raise UsageError(
            "--python is for --runner host", fix="to choose among the recipe's Pythons, use --python-version"
        )
    return name, find_interpreter(python) if name == "host" else None


def plan_jobs(
    project: Project,
    selection: Selection,
    host_python: Interpreter | None,
    *,
    locked: bool,
    one: str | None,
    notify: Listener,
) -> list[Job]:
    """All that can be refused is refused here, before any download. `one` is what needs a single cell."""
    if host_python:
        project = dataclasses.replace(project, recipe=host_recipe(project.recipe, host_python, notify))
    if not selection.cpu and not selection.ids and platform.machine() in project.recipe.matrix.cpu:
        selection = structs.replace(selection, cpu=[platform.machine()])
    cells = plan_cells(project.recipe, selection)
    if one and len(cells) > 1:
        raise UsageError(
            f"{one} needs one cell, and {len(cells)} are selected", fix="choose with --sm, --cuda or --cell"
        )
    sources = scan_sources(project)
    for each in cells:
        for check in (requirements, source_archs, check_factories):
            check(Job(project, sources, each, None))
    locks = {} if host_python else locks_for(project, cells, frozen=locked, notify=notify)
    return [Job(project, sources, each, locks.get(each)) for each in cells]


def _install(wheel: Path, target: Interpreter, notify: Listener) -> None:
    install_wheel(wheel, target.executable)
    if target.torch is None:
        notify(Notice(f"{target.executable} has no torch, which the wheel needs", warning=True))
