"""Builds the cell that fits an interpreter, and installs it there as an editable package."""

import os
from pathlib import Path

from kbuild.backends.choose import backend_of
from kbuild.compiling.cell import checked_wheel, failure, users_diagnostics
from kbuild.compiling.discovery import complete_for_failed
from kbuild.compiling.timeline import keep_files
from kbuild.developing.clangd import write_compile_commands
from kbuild.developing.editable import install_editable
from kbuild.developing.state import DevelopOptions, DevelopReport, Snapshot, snapshot_of
from kbuild.errors import UsageError
from kbuild.host.gpus import host_gpus
from kbuild.host.packages import unmet_requirements
from kbuild.host.python import Interpreter, find_interpreter
from kbuild.model.cells import matrix_families
from kbuild.model.events import Listener, Notice, Progress
from kbuild.planning.jobs import plan_jobs, runner_for
from kbuild.planning.load import load_project
from kbuild.planning.selection import select_cells
from kbuild.recipe.project import Project
from kbuild.recipe.sources import watched_paths
from kbuild.runners.choose import is_hermetic
from kbuild.workspace.budget import machine_budget
from kbuild.workspace.fingerprint import PACKAGE
from kbuild.workspace.job import Job
from kbuild.workspace.third_party import IncompleteLockError
from kbuild.workspace.tools import ToolchainPool
from kbuild.workspace.workspace import Session, cell_folder_of, open_workspace


def develop_once(
    options: DevelopOptions, jobs: int | None, memory: str | None, snapshot: Snapshot, notify: Listener
) -> DevelopReport:
    """`snapshot` is filled with what the result depends on, as far as that is known, even if the build fails."""
    project = load_project(options.recipe, options.env)
    # The files are described before they are read, so that an edit during the build counts as a change.
    snapshot.clear()
    snapshot |= snapshot_of([project.recipe_path, *watched_paths(project), *PACKAGE.rglob("*.py")])
    python = _interpreter(options.python)
    build = project.recipe.build
    budget = machine_budget(jobs or build.jobs, build.nvcc_threads, memory)
    session = Session(budget=budget, notify=notify, source_root=str(project.root))
    try:
        job = _job_for(project, options, python, notify)
        try:
            report, record = _build_and_install(job, session, python)
        except IncompleteLockError as error:
            if not complete_for_failed([job], [failure(job, error)], notify):
                raise
            report, record = _build_and_install(_job_for(project, options, python, notify), session, python)
    finally:
        snapshot |= snapshot_of([project.lock_path])
    installed = [
        record,
        Path(report.compile_commands),
        *([python.torch_folder / "version.py"] if python.torch_folder else []),
    ]
    snapshot |= snapshot_of(installed)
    return report


def _interpreter(given: str | None) -> Interpreter:
    chosen = given or os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    python = find_interpreter(chosen or None)
    # A Python that merely happens to be found may be kbuild's own, or the system's.
    if not chosen and not python.torch_folder:
        raise UsageError("no environment is active", fix="activate the one to install into, or name it with --python")
    return python


def _job_for(project: Project, options: DevelopOptions, python: Interpreter, notify: Listener) -> Job:
    recipe = project.recipe
    torch = options.torch
    if not torch and recipe.matrix.torch and recipe.build.abi == "classic" and python.torch:
        torch = (python.torch.release,)
    cuda = options.cuda
    if not cuda and python.torch and python.torch.cuda in recipe.matrix.cuda:
        cuda = (python.torch.cuda,)
    families = options.sm
    if not families and recipe.build.gpu_code != "jit":
        families = ("auto",) if host_gpus().visible else matrix_families(recipe)[:1]
        if families != ("auto",) and len(matrix_families(recipe)) > 1:
            notify(Notice(f"this machine has no GPU, so the family {families[0]} is built. --sm chooses another"))
    hermetic = is_hermetic(options.runner or recipe.build.runner)
    runner = runner_for(project, options.runner, None if hermetic else python.executable)
    selection = select_cells(families, cuda, torch, python.short_version, profile=options.profile)
    return plan_jobs(project, selection, runner, notify, option_needing_one_cell="develop")[0]


def _build_and_install(job: Job, session: Session, python: Interpreter) -> tuple[DevelopReport, Path]:
    """Nothing is installed before the wheel has passed the gate, so a failure leaves the last working one in place."""
    writable = backend_of(job.recipe).writes_to_sources
    with ToolchainPool(session.notify) as toolchains:
        tools = toolchains.tools_for(job)
        try:
            with open_workspace(job, tools, session, writable_sources=writable) as workspace:
                with checked_wheel(workspace) as (built, wheel, manifest):
                    workspace.progress("installing")
                    record = install_editable(wheel, built, python)
                commands = write_compile_commands(workspace, built.compiled.commands)
        finally:
            session.notify(Progress(job.cell.id, finished=True))
    keep_files(cell_folder_of(job), built.compiled.files)
    for unmet in unmet_requirements(manifest.package.name, python.path, python.markers):
        session.notify(Notice(f"in {python.executable}, {unmet}", warning=True))
    report = DevelopReport(
        changed=True,
        name=manifest.package.name,
        version=manifest.package.version,
        cell=job.cell.id,
        python=python.executable,
        compile_commands=str(commands),
        compiled=tuple(sorted(file.source for file in built.compiled.files if not file.cached)),
        diagnostics=users_diagnostics(job, manifest),
    )
    return report, record
