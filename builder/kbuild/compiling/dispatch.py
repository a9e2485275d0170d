"""Applies the user's options to a list of jobs, and sends them to this machine or to a cluster."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.cluster.tasks import Cluster
from kbuild.compiling.cell import BuildContext, failure
from kbuild.compiling.remote import ClusterBuilder
from kbuild.compiling.report import CellResult
from kbuild.compiling.schedule import Builder, build_here, open_context, run_jobs
from kbuild.compiling.timeline import TRACE, keep_files, trace_of
from kbuild.errors import FailedError, UsageError
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.forms import PathLike
from kbuild.store.shared import SharedCache
from kbuild.system.files import write_atomic
from kbuild.workspace.budget import machine_budget
from kbuild.workspace.job import Job
from kbuild.workspace.workspace import Session, cell_folder_of


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """These say how cells are built. None of them can change a wheel's bytes."""

    out: PathLike = "dist"
    jobs: int | None = None
    nvcc_threads: int | None = None
    memory: str | None = None
    no_cache: bool = False
    plain_nvcc: bool = False
    debug_symbols: bool = False
    shared_cache: PathLike | None = None
    shared_cache_read_only: bool = False
    keep_existing: bool = False  # A wheel that `out` already holds for the same inputs is not built again.
    no_build: bool = False  # A cell that neither `out` nor a cache holds fails instead of being built.

    def __post_init__(self) -> None:
        machine_budget(self.jobs, self.nvcc_threads, self.memory)  # This refuses limits that make no sense.
        if Path(self.out).exists() and not Path(self.out).is_dir():
            raise UsageError(f"{self.out} is a file", where="--out", fix="name a folder")
        if self.no_build and self.no_cache:
            raise UsageError("--no-build and --no-cache exclude each other", fix="leave one out")
        if self.shared_cache is not None:
            SharedCache(self.shared_cache, self.shared_cache_read_only, ignore)  # This refuses a URL of no store.


def build_cells(
    jobs: Sequence[Job], options: BuildOptions, cluster: Cluster | None, notify: Listener
) -> list[CellResult]:
    """The jobs are all of one project. There is one result for each, in their order."""
    recipe = jobs[0].project.recipe
    compilers = options.jobs or recipe.build.jobs
    threads = options.nvcc_threads or recipe.build.nvcc_threads
    budget = machine_budget(compilers, threads, options.memory)
    session = Session(
        budget=budget,
        notify=notify,
        use_cache=not options.no_cache,
        keep_symbols=options.debug_symbols,
        splits_compiles=not options.plain_nvcc,
    )
    shared = None
    if options.shared_cache is not None and jobs[0].hermetic:
        shared = SharedCache(options.shared_cache, options.shared_cache_read_only, notify)
    elif options.shared_cache is not None:
        notify(Notice("the host runner's work is never cached, so the shared cache is not used", warning=True))
    builder: Builder = build_here
    if options.no_build:
        builder = _refuse
    elif cluster:
        builder = ClusterBuilder(cluster, compilers, threads, budget.memory if options.memory else None)
    with open_context(jobs[0], session, Path(options.out), shared, options.keep_existing) as context:
        results = run_jobs(jobs, context, builder)
    with contextlib.suppress(OSError):  # The wheels are there, so a full disk must not fail the build now.
        for job, result in zip(jobs, results, strict=True):
            if result.files:
                keep_files(cell_folder_of(job), result.files)
        if any(result.files for result in results):
            write_atomic(trace_path(jobs[0]), trace_of(results))
    return results


def trace_path(job: Job) -> Path:
    return cell_folder_of(job).with_name(TRACE)


def _refuse(jobs: Sequence[Job], context: BuildContext) -> list[CellResult]:
    fix = "bring the files of a build by this kbuild from these sources, or leave out --no-build"
    return [failure(job, FailedError(f"{context.out.name} has no wheel for this cell", fix=fix)) for job in jobs]
