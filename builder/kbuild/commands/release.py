"""`kbuild release` builds, verifies and tests every cell, and publishes only if all have passed or been waived."""

import os
from collections.abc import Mapping, Sequence

from kbuild.compiling.dispatch import BuildOptions
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike, Paths, Words, as_list
from kbuild.model.store import DEFAULT_CHANNEL
from kbuild.planning.jobs import runner_for
from kbuild.planning.load import load_project, with_version
from kbuild.planning.selection import select_cells
from kbuild.publishing.report import PublishOptions
from kbuild.recipe.find import output_folder
from kbuild.releasing.pipeline import ReleaseOptions, run_release
from kbuild.releasing.report import ReleaseReport
from kbuild.testing.rig import TestOptions
from kbuild.testing.run import suite_name


def release(
    recipe: PathLike | None = None,
    *,
    sm: Words = (),
    cuda: Words = (),
    torch: Words = (),
    python_version: Words = (),
    cpu: Words = (),
    cell: Words = (),
    runner: str | None = None,
    env: Mapping[str, str] | None = None,
    set_version: str | None = None,
    out: PathLike = "dist",
    jobs: int | None = None,
    nvcc_threads: int | None = None,
    memory: str | None = None,
    no_cache: bool = False,
    no_build: bool = False,
    debug_symbols: bool = False,
    shared_cache: PathLike | None = None,
    shared_cache_read_only: bool = False,
    ray: str | None = None,
    fleet: PathLike | None = None,
    suite: str = "smoke",
    python: Paths = (),
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    untested: str | None = None,
    waive_failures: str | None = None,
    against: str | None = None,
    key: PathLike | None = None,
    max_size: str | None = None,
    public_url: str | None = None,
    repository_url: str | Sequence[str] = (),
    index_url: str | Sequence[str] = (),
    dry_run: bool = False,
    report: PathLike | None = None,
    notify: Listener = ignore,
) -> ReleaseReport:
    """Wheels and receipts that `out` holds for the same inputs are kept. The report says what held a release back."""
    testing = TestOptions(suite_name(suite), tuple(map(os.fspath, as_list(python))))
    publishing = PublishOptions(
        store, channel, untested, key, max_size, public_url, repository_url, index_url, dry_run, waive_failures, fleet
    )
    building = BuildOptions(
        out=output_folder(out, recipe),
        jobs=jobs,
        nvcc_threads=nvcc_threads,
        memory=memory,
        no_cache=no_cache,
        debug_symbols=debug_symbols,
        shared_cache=shared_cache,
        shared_cache_read_only=shared_cache_read_only,
        keep_existing=True,
        no_build=no_build,
    )
    project = with_version(load_project(recipe, env, cpu), set_version)
    options = ReleaseOptions(runner_for(project, runner), building, testing, publishing, ray, against, report)
    return run_release(project, select_cells(sm, cuda, torch, python_version, cpu, cell), options, notify)
