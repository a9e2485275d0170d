"""Builds several cells at once. When one cell fails, the others still finish."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.compiling import cell_cache
from kbuild.compiling.cell import BuildContext, build_cell, failure, from_cache
from kbuild.compiling.report import CellResult
from kbuild.errors import KbuildError
from kbuild.recipe.git import describe_source
from kbuild.recipe.sources import test_files
from kbuild.store.shared import SharedCache
from kbuild.wheel.writer import write_tarball
from kbuild.workspace.job import Job
from kbuild.workspace.steps.remote import Workers
from kbuild.workspace.tools import ToolchainPool, Tools
from kbuild.workspace.workspace import Session

_MOST_CELLS_AT_ONCE = 8

# A function that builds the cells which no cache had.
Builder = Callable[[Sequence[Job], BuildContext], list[CellResult]]


@contextlib.contextmanager
def open_context(
    job: Job, session: Session, out: Path, shared: SharedCache | None = None, keep_existing: bool = False
) -> Iterator[BuildContext]:
    """Pack the tests and ask git about the sources, once for all the cells of this job's project."""
    tests = test_files(job.project)
    with tempfile.NamedTemporaryFile(prefix="kbuild-") as archive:
        write_tarball(Path(archive.name), tests)
        yield BuildContext(
            session=session,
            out=out.absolute(),
            source=describe_source(job.project, job.sources, tests.values(), session.notify),
            tests=Path(archive.name) if tests else None,
            shared=shared,
            existing=cell_cache.in_output_folder(out) if keep_existing else {},
        )


def build_here(jobs: Sequence[Job], context: BuildContext) -> list[CellResult]:
    failed = []
    ready: list[tuple[Job, Tools, Workers | None]] = []
    with ToolchainPool(context.session.notify) as toolchains:
        # Downloads happen on this thread, where Ctrl-C reaches them.
        for job in jobs:
            try:
                ready.append((job, toolchains.tools_for(job), None))
            except (KbuildError, OSError) as error:
                failed.append(failure(job, error))
        # Run one more cell than there are jobs, so that the cores stay busy while a cell links and packs.
        return [*failed, *build_side_by_side(ready, context, context.session.budget.jobs + 1)]


def build_side_by_side(
    ready: Sequence[tuple[Job, Tools, Workers | None]], context: BuildContext, at_once: int
) -> list[CellResult]:
    with ThreadPoolExecutor(min(at_once, _MOST_CELLS_AT_ONCE)) as threads:
        futures = [threads.submit(build_cell, job, tools, context, workers) for job, tools, workers in ready]
        try:
            return [future.result() for future in futures]
        except BaseException:
            context.session.cancel.set()
            threads.shutdown(cancel_futures=True)
            raise


def run_jobs(jobs: Sequence[Job], context: BuildContext, builder: Builder = build_here) -> list[CellResult]:
    results: dict[str, CellResult] = {}
    for job in jobs:
        try:
            if cached := from_cache(job, context):
                results[job.cell.id] = cached
        except (KbuildError, OSError) as error:
            results[job.cell.id] = failure(job, error)
    if missing := [job for job in jobs if job.cell.id not in results]:
        results |= {result.id: result for result in builder(missing, context)}
    return [results[job.cell.id] for job in jobs]
