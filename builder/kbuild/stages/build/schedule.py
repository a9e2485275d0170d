"""Building several cells at once. One cell's failure does not lose the others."""

import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.errors import KbuildError
from kbuild.host.python import Interpreter
from kbuild.model.events import Listener
from kbuild.recipe.git import describe_source
from kbuild.recipe.sources import test_files
from kbuild.stages.build.budget import Budget
from kbuild.stages.build.cell import Run, build_cell, failure, from_cache
from kbuild.stages.build.job import Job
from kbuild.stages.build.report import CellResult
from kbuild.stages.build.tools import Tools, Toolshed
from kbuild.wheel.writer import write_tarball

_MOST_CELLS_AT_ONCE = 8


def run_jobs(
    jobs: Sequence[Job],
    out: Path,
    *,
    runner: str,
    budget: Budget,
    python: Interpreter | None = None,
    use_cache: bool,
    debug_symbols: bool = False,
    notify: Listener,
) -> list[CellResult]:
    """The jobs are of one project."""
    project, tests = jobs[0].project, test_files(jobs[0].project)
    source = describe_source(project, jobs[0].sources, tests.values(), notify)
    results: dict[str, CellResult] = {}
    waiting: list[tuple[Job, Tools]] = []
    with tempfile.NamedTemporaryFile(prefix="kbuild-") as archive, Toolshed(runner, python, notify) as shed:
        write_tarball(Path(archive.name), tests)
        archived = Path(archive.name) if tests else None
        run = Run(out, source, archived, runner, budget, use_cache, debug_symbols, notify, threading.Event())
        # Downloads happen on this thread, where Ctrl-C reaches them.
        for job in jobs:
            try:
                if cached := from_cache(job, run):
                    results[job.cell.id] = cached
                else:
                    waiting.append((job, shed.tools_for(job)))
            except (KbuildError, OSError) as error:
                results[job.cell.id] = failure(job, error)
        # One more cell than jobs, so that the cores stay busy while a cell links and packs.
        with ThreadPoolExecutor(min(budget.jobs + 1, _MOST_CELLS_AT_ONCE)) as pool:
            try:
                results |= {each.id: each for each in pool.map(lambda pair: build_cell(pair[0], pair[1], run), waiting)}
            finally:
                run.cancel.set()
    return [results[job.cell.id] for job in jobs]
