"""`kbuild build` turns a recipe into checked wheels, each with its manifest and tests."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from kbuild.cluster.tasks import connected
from kbuild.compiling.discovery import complete_for_failed
from kbuild.compiling.dispatch import BuildOptions, build_cells, trace_path
from kbuild.compiling.report import BuildReport
from kbuild.errors import UsageError
from kbuild.host.packages import unmet_requirements
from kbuild.host.python import Interpreter, find_interpreter
from kbuild.inputs.index import install_wheel
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.forms import PathLike, Words
from kbuild.planning.jobs import plan_jobs, runner_for
from kbuild.planning.load import load_project, with_version
from kbuild.planning.selection import select_cells
from kbuild.recipe.find import output_folder
from kbuild.runners.choose import is_hermetic
from kbuild.workspace.job import Job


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
    profile: str = "release",
    set_version: str | None = None,
    out: PathLike = "dist",
    jobs: int | None = None,
    nvcc_threads: int | None = None,
    memory: str | None = None,
    env: Mapping[str, str] | None = None,
    no_cache: bool = False,
    plain_nvcc: bool = False,
    locked: bool = False,
    debug_symbols: bool = False,
    install: PathLike | None = None,
    shared_cache: PathLike | None = None,
    shared_cache_read_only: bool = False,
    ray: str | None = None,
    notify: Listener = ignore,
) -> BuildReport:
    """Build the selected cells. A cell that fails is in the report, and does not stop the others."""
    project = with_version(load_project(recipe, env, cpu), set_version)
    options = BuildOptions(
        out=output_folder(out, recipe),
        jobs=jobs,
        nvcc_threads=nvcc_threads,
        memory=memory,
        no_cache=no_cache,
        plain_nvcc=plain_nvcc,
        debug_symbols=debug_symbols,
        shared_cache=shared_cache,
        shared_cache_read_only=shared_cache_read_only,
    )
    if not is_hermetic(runner or project.recipe.build.runner):
        python = python or install  # The host runner builds against the interpreter that it installs into.
        if ray is not None:
            fix = "use a container runner"
            raise UsageError("the host runner uses this machine's compilers", where="--ray", fix=fix)
    target = find_interpreter(install) if install else None
    if target:
        python_version = python_version or target.short_version
    elif ray is not None:
        cpu = cpu or project.recipe.matrix.cpu  # A cluster may have every CPU of the matrix.
    selection = select_cells(sm, cuda, torch, python_version, cpu, cell, profile)
    runner_choice = runner_for(project, runner, python)
    one_cell = "--install" if target else None

    def plan() -> list[Job]:
        return plan_jobs(project, selection, runner_choice, notify, locked=locked, option_needing_one_cell=one_cell)

    cell_jobs = plan()
    with connected(ray, notify) as cluster:
        results = tuple(build_cells(cell_jobs, options, cluster, notify))
        if not locked and complete_for_failed(cell_jobs, results, notify):
            results = tuple(build_cells(plan(), options, cluster, notify))
    trace = trace_path(cell_jobs[0]) if any(result.files for result in results) else None
    report = BuildReport(cells=results, trace=str(trace) if trace and trace.exists() else None)
    if target and results[0].path:
        _install(Path(results[0].path), target, notify)
        return structs.replace(report, installed=target.executable)
    return report


def _install(wheel: Path, target: Interpreter, notify: Listener) -> None:
    """Install the wheel alone, and name each of its requirements that the environment does not meet."""
    install_wheel(wheel, target.executable)
    name = wheel.name.partition("-")[0]
    for unmet in unmet_requirements(name, target.path, target.markers):
        notify(Notice(f"in {target.executable}, {unmet}", warning=True))
