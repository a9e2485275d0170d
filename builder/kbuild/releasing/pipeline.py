"""Runs the steps of a release in order: build, verify, test, compare and publish."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from kbuild.bundles.rule import require_clean
from kbuild.cluster.tasks import connected
from kbuild.compiling.dispatch import BuildOptions, build_cells
from kbuild.compiling.report import CellResult, Failure
from kbuild.errors import CannotCheckError, FailedError, KbuildError, UsageError, explained
from kbuild.host.python import find_interpreter
from kbuild.model.cells import Selection
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.forms import PathLike
from kbuild.model.manifest import RELEASE_PAGE, Source
from kbuild.model.store import ROOT_FILE
from kbuild.planning.jobs import plan_jobs
from kbuild.publishing.publisher import Publisher
from kbuild.publishing.report import PublishOptions
from kbuild.recipe.git import describe_source
from kbuild.recipe.project import Project
from kbuild.recipe.sources import test_files
from kbuild.releasing.comparing import Comparer
from kbuild.releasing.page import render
from kbuild.releasing.qualifying import Qualifier, TestMachines, verify_wheels
from kbuild.releasing.report import ArchTest, Phase, ReleasedCell, ReleaseReport, ServedMachine
from kbuild.releasing.summary import caveats, served_machines
from kbuild.runners.choose import RunnerChoice
from kbuild.store.predecessors import require_channel
from kbuild.system.files import PendingFile, write_atomic
from kbuild.testing.rig import TestOptions


class ReleaseOptions(Struct, frozen=True):
    runner: RunnerChoice
    building: BuildOptions
    testing: TestOptions
    publishing: PublishOptions
    ray: str | None
    against: str | None
    report: PathLike | None


def run_release(project: Project, selection: Selection, options: ReleaseOptions, notify: Listener) -> ReleaseReport:
    if not options.runner.hermetic:
        raise UsageError("the host runner's wheels cannot be made again", fix="release with a container runner")
    # Unlike a build, a release covers every CPU of the matrix and never changes the lock.
    selection = structs.replace(selection, cpu=selection.cpu or project.recipe.matrix.cpu)
    jobs = plan_jobs(project, selection, options.runner, notify, locked=True)
    source = describe_source(project, jobs[0].sources, test_files(project).values(), ignore)
    out = Path(options.building.out)
    page = Path(options.report or out / RELEASE_PAGE).absolute()
    publisher = _preflight(source, options, page, notify)
    policy = publisher.policy
    target = publisher.store_target
    phases: list[Phase] = []
    discontinued = []
    with connected(options.ray, notify) as cluster:
        with PendingFile(page):  # Fail now if the report is not writable, and remove the previous release's report.
            page.unlink(missing_ok=True)
        gpus = TestMachines(options.testing, cluster)
        qualifier = Qualifier(gpus, policy, notify)
        qualifier.warn_of_missing_gpus([job.cell for job in jobs], out)
        with _timed("build", phases):
            built = build_cells(jobs, options.building, cluster, notify)
        with _timed("verify", phases):
            verified = verify_wheels(built, policy.machines, notify)
        with _timed("test", phases):
            tested = qualifier.qualify(verified)
        if options.against and target:
            with _timed("compare", phases):
                comparer = Comparer(target.store, options.against, gpus, bool(policy.untested_reason), notify)
                tested = comparer.compare(verified, tested)
                discontinued = comparer.discontinued(verified)
    cells = [tested.get(result.id) or _unbuilt(result) for result in built]
    machines = served_machines(policy.machines, verified, tested)
    error = None
    try:
        _require_passed(cells)
        _require_fleet_served(machines)
        with _timed("publish", phases):
            wheels = publisher.publish([wheel.bundle.path for wheel in verified]).wheels
        cells = [structs.replace(cell, published=wheel) for cell, wheel in zip(cells, wheels, strict=True)]
    except (KbuildError, OSError) as raised:
        error = Failure.of(explained(raised))
    package = verified[0].bundle.manifest.package if verified else project
    report = ReleaseReport(
        name=package.name,
        version=package.version.partition("+")[0],
        commit=source.commit,
        suite=options.testing.suite,
        untested_reason=options.publishing.untested,
        dry_run=options.publishing.dry_run,
        cells=tuple(cells),
        phases=tuple(phases),
        error=error,
        page=str(page),
        store=target.store.storage.location if target else None,
        channel=target.channel if target else None,
        against=options.against,
        machines=machines,
        caveats=(*caveats(cells, machines), *discontinued),
    )
    try:
        write_atomic(page, render(report))
    except OSError as failure:  # This is only a warning, because the wheels may be published by now.
        notify(Notice(f"{page} was not written: {failure.strerror}", warning=True))
    return report


def _preflight(source: Source, options: ReleaseOptions, page: Path, notify: Listener) -> Publisher:
    """Refuse wrong options, a store that cannot be reached and uncommitted changes, before anything is built."""
    if options.testing.suite == "cpu":
        raise UsageError("the cpu suite cannot qualify a wheel", where="--suite", fix="use smoke, bounded or full")
    if options.ray is None:
        for python in options.testing.pythons:
            find_interpreter(python)
    if page.is_dir():
        raise UsageError(f"{page} is a folder", where="--report", fix="name a file")
    publisher = Publisher(options.publishing, notify, options.testing.suite)
    if target := publisher.store_target:
        target.store.storage.read(ROOT_FILE)
        if options.against is not None:
            require_channel(target.store, options.against, may_be_new=target.channel)
    elif options.against is not None:
        fix = "leave it out, and compare the wheels with `kbuild diff` and `kbuild benchmark`"
        raise UsageError("an index server has no channels", where="--against", fix=fix)
    if not options.publishing.dry_run:
        require_clean(source, "the release")
    return publisher


@contextlib.contextmanager
def _timed(name: Any, phases: list[Phase]) -> Iterator[None]:
    started = time.time()
    try:
        yield
    finally:
        phases.append(Phase(name=name, started_at=round(started, 3), seconds=round(time.time() - started, 3)))


def _unbuilt(result: CellResult) -> ReleasedCell:
    return ReleasedCell(id=result.id, status="failed", build=result, error=result.error, findings=result.findings)


def _require_passed(cells: Sequence[ReleasedCell]) -> None:
    again = "and then run this again, which keeps what is done"
    if failed := [cell for cell in cells if cell.status == "failed"]:
        steps: list[ReleasedCell | ArchTest] = [*failed, *(test for cell in failed for test in cell.tests)]
        kinds = {step.error.kind for step in steps if step.error}
        kind = CannotCheckError if kinds <= {"cannot-check"} else FailedError
        message = f"{len(failed)} of {len(cells)} cells did not pass, so nothing was published"
        raise kind(message, fix=f"fix them, {again}")
    if untested := [cell for cell in cells if cell.status == "untested"]:
        message = f"{len(untested)} of {len(cells)} cells have untested code, so nothing was published"
        raise CannotCheckError(message, fix=f"see the reason for each, {again}")


def _require_fleet_served(machines: dict[str, ServedMachine]) -> None:
    for name, machine in machines.items():
        if machine.cell is None:
            kind = CannotCheckError if machine.status == "unknown" else FailedError
            raise kind(
                f"no wheel of this release is known to run on the fleet's {name}",
                fix="add a cell for it, or take it out of the fleet file",
                output="\n".join(machine.reasons),
            )
