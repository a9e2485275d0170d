"""Build: from a recipe to checked wheels, each with its manifest and tests."""

import dataclasses
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import get_args

from msgspec import structs

from kbuild.errors import UsageError, suggestion
from kbuild.host.python import Interpreter, find_interpreter
from kbuild.host.resources import usable_cores, usable_memory
from kbuild.model.cells import Selection, plan_cells
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.forms import parse_size
from kbuild.model.recipe import RunnerName
from kbuild.recipe.load import Project, load_project
from kbuild.recipe.sources import scan_sources
from kbuild.runners.choose import candidates
from kbuild.stages.build.budget import Budget
from kbuild.stages.build.job import Job
from kbuild.stages.build.pack import requirements
from kbuild.stages.build.pep517.environment import source_archs
from kbuild.stages.build.report import BuildReport
from kbuild.stages.build.schedule import run_jobs
from kbuild.stages.build.tilelang.lowering import check_factories
from kbuild.stages.build.tools import host_recipe
from kbuild.stages.lock import locks_for
from kbuild.stages.plan import PathLike, Words, checked_env, select
from kbuild.toolchain.index import install_wheel

# The rest is left to the kernel, the linker and kbuild.
_USABLE_SHARE = 0.9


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
    notify: Listener = ignore,
) -> BuildReport:
    """Build the selected cells. A cell that fails is in the report, and does not stop the others."""
    project = load_project(recipe, checked_env(env))
    settings = project.recipe.build
    budget = make_budget(jobs or settings.jobs, nvcc_threads or settings.nvcc_threads, memory)
    target = find_interpreter(install) if install else None
    if Path(out).exists() and not Path(out).is_dir():
        raise UsageError(f"{out} is a file", where="--out", fix="name a folder")
    selection = select(sm, cuda, torch, python_version or (target.short_version if target else ()), cpu, cell)
    name, host_python = choose_runner(project, runner, python or install, given_python=python is not None)
    work = plan_jobs(project, selection, host_python, locked=locked, one="--install" if target else None, notify=notify)

    results = run_jobs(
        work,
        Path(out).absolute(),
        runner=name,
        budget=budget,
        python=host_python,
        use_cache=not no_cache,
        debug_symbols=debug_symbols,
        notify=notify,
    )
    if target and (wheel := results[0].path):
        _install(Path(wheel), target, notify)
        return BuildReport(cells=tuple(results), installed=target.executable)
    return BuildReport(cells=tuple(results))


def make_budget(jobs: int | None, threads: int | None, memory: str | None) -> Budget:
    if min(jobs or 1, threads or 1) < 1:
        raise UsageError("jobs and nvcc threads must be 1 or more", fix="leave them out to use the whole machine")
    allowed = parse_size(memory, "--memory") if memory else int(usable_memory() * _USABLE_SHARE)
    return Budget(usable_cores(), allowed, jobs, threads)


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
