"""Runs a bundle's benchmark suite on an old wheel and on the bundle's own, in turns and on the same GPU."""

import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

from msgspec import Struct, structs

from kbuild.bundles.bundle import Bundle
from kbuild.cluster.tasks import Cluster
from kbuild.errors import CannotCheckError, FailedError, NothingToCompareError
from kbuild.formats import documents
from kbuild.host.python import find_interpreter
from kbuild.model.benchmark import BENCHMARK_VERSION, FEWEST_TURNS, BenchmarkResult, Timing
from kbuild.model.binaries import summarise
from kbuild.model.events import Listener, Progress, ignore
from kbuild.model.manifest import Artifact, Manifest
from kbuild.model.recipe import Benchmarks
from kbuild.testing.environment import Environment
from kbuild.testing.launches import require_cuda
from kbuild.testing.remote import on_cluster
from kbuild.testing.rig import Rig, TestOptions, rig_for
from kbuild.testing.suite import run_pytest
from kbuild.version import __version__
from kbuild.wheel.opening import read_wheels

Turn = Callable[[], dict[str, float]]  # It runs the suite once, and returns each benchmark's time.


class NotComparableError(CannotCheckError):
    """The old wheel does not work in the environment that the new one needs."""


class BenchmarkReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    result: BenchmarkResult
    result_path: str
    node: str | None = None  # On a cluster, this node ran the suite.


def run_benchmarks(
    bundle: Bundle, old: Path, options: TestOptions, cluster: Cluster | None, notify: Listener
) -> BenchmarkReport:
    """Compare the wheels, and write the result beside the bundle's."""
    if bundle.manifest.recipe.tests.benchmarks.path is None:
        fix = "name its folder with tests.benchmarks.path in the recipe, and build again"
        raise NothingToCompareError("the project has no benchmark suite", fix=fix)
    node = None
    if cluster:
        result, node = on_cluster(cluster, _run_here, bundle, options, notify, [old])
    else:
        result = _run_here(bundle, options, notify, old)
    (path,) = bundle.add_files({result.file_name: documents.encode(result)})
    return BenchmarkReport(result=result, result_path=path, node=node)


def take_turns(run_old: Turn, run_new: Turn, settings: Benchmarks) -> tuple[list[Timing], list[str]]:
    """Return the timings, and the benchmarks that have none. A wheel is called slower only after every turn."""
    old: list[dict[str, float]] = []
    new: list[dict[str, float]] = []
    timings: list[Timing] = []
    for turn in range(settings.turns):
        # The wheels go first alternately, so that a GPU that is warming up favours neither.
        for run, results in [(run_new, new), (run_old, old)][:: -1 if turn % 2 else 1]:
            results.append(run())
        shared = sorted(set(new[0]).intersection(*old, *new))
        if not shared:
            break
        if len(new) >= FEWEST_TURNS:
            timings = [
                Timing.of(name, [times[name] for times in old], [times[name] for times in new], settings.tolerance)
                for name in shared
            ]
            if all(timing.slowdown + timing.noise <= settings.tolerance for timing in timings):
                break
    return timings, sorted(set().union(*old, *new).difference(timing.name for timing in timings))


def _run_here(bundle: Bundle, options: TestOptions, notify: Listener, old_wheel: Path) -> BenchmarkResult:
    started = time.monotonic()
    manifest = bundle.manifest
    settings = manifest.recipe.tests.benchmarks
    with rig_for(bundle, options, notify) as rig:
        assert rig.gpu and manifest.tests
        new = _Contender(rig, rig.wheel, manifest, notify, is_old=False)
        old = _Contender(rig, old_wheel, _as_manifest(old_wheel, manifest), notify, is_old=True)
        require_cuda(new.environment, rig.gpu)
        timings, not_compared = take_turns(old.run, new.run, settings)
        torch = find_interpreter(new.environment.python).torch
    notify(Progress("benchmarks", finished=True))
    if not timings:
        message = f"{old_wheel.name} ran none of the benchmarks that the new wheel ran"
        raise NotComparableError(message, fix="keep a benchmark that both wheels can run", output=old.output)
    return BenchmarkResult(
        schema_version=BENCHMARK_VERSION,
        old=old.manifest.wheel,
        new=manifest.wheel,
        tests_sha256=manifest.tests.sha256,
        tolerance=settings.tolerance,
        timings=tuple(timings),
        not_compared=tuple(not_compared),
        gpu=rig.gpu,
        python=rig.python.version,
        torch=torch.version if torch else "",
        kbuild_version=__version__,
        finished_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - started, 2),
    )


def _as_manifest(wheel: Path, new: Manifest) -> Manifest:
    """The old wheel runs the new one's suite, so only the files in the manifest are its own."""
    (facts,) = read_wheels([wheel], ignore)
    return structs.replace(
        new,
        wheel=Artifact(file=facts.file, sha256=facts.sha256, size=facts.size),
        members=facts.members,
        libraries=tuple(summarise(library, fatbins=False) for library in facts.libraries),
    )


class _Contender:
    """One of the two wheels, in an environment of its own. Each turn is a new process."""

    def __init__(self, rig: Rig, wheel: Path, manifest: Manifest, notify: Listener, *, is_old: bool) -> None:
        self.manifest = manifest
        self.output = ""
        self._is_old = is_old
        self._notify = notify
        self._turns = 0
        self.environment = self._install(rig, wheel)

    def _install(self, rig: Rig, wheel: Path) -> Environment:
        try:
            environment, unmet = rig.install(wheel, self._notify)
        except FailedError as error:
            raise self._error([error.message, error.output]) from None
        if unmet:
            raise self._error(unmet)
        environment.lend("pytest-benchmark")
        return environment

    def run(self) -> dict[str, float]:
        settings = self.manifest.recipe.tests.benchmarks
        self._turns += 1
        self._notify(Progress("benchmarks", f"turn {self._turns} of the {'old' if self._is_old else 'new'} wheel"))
        target = str(settings.path)
        if not (self.environment.tests / target).exists():
            fix = "give tests.benchmarks.path as a path within the folder of tests, and build again"
            raise CannotCheckError(f"the wheel's tests have no {target}", fix=fix)
        args = ["-p", "pytest_benchmark.plugin", "--benchmark-only", "--continue-on-collection-errors"]
        outcome = run_pytest(self.environment, self.manifest, args, target, settings.timeout, lambda line: None)
        self.output = outcome.output
        # The old wheel may lack what a new benchmark calls. Any other trouble makes its times worthless too.
        failed_tests = outcome.counts.failed + outcome.counts.errors
        if len(outcome.problems) > (failed_tests if self._is_old else 0):
            raise self._error(outcome.problems)
        if not outcome.timings and not self._is_old:
            fix = "give its tests pytest-benchmark's `benchmark` fixture, or see why they skip"
            raise CannotCheckError(f"no benchmark ran ({outcome.counts.skipped} skipped)", fix=fix, output=self.output)
        return outcome.timings

    def _error(self, problems: list[str]) -> NotComparableError | FailedError:
        file = self.manifest.wheel.file
        output = "\n".join(filter(None, [self.output, *problems]))
        if self._is_old:
            fix = "name an interpreter that fits both wheels with --python PATH"
            return NotComparableError(f"{file} cannot run the benchmarks: {problems[0]}", fix=fix, output=output)
        return FailedError(
            f"{file} failed its benchmarks: {problems[0]}", fix="fix the wheel or the benchmark", output=output
        )
