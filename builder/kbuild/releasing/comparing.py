"""Compares each wheel of a release with its predecessor in a channel, and holds back one that is worse."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import tomli_w
from msgspec import Struct, structs
from packaging.version import Version

from kbuild.bundles.bundle import Bundle
from kbuild.checks.diff import compare
from kbuild.compiling.report import Failure
from kbuild.errors import CannotCheckError, FailedError, KbuildError, explained
from kbuild.formats import documents
from kbuild.model.arch import arch_name
from kbuild.model.benchmark import BENCHMARK_SUFFIX, BENCHMARK_VERSION, BenchmarkResult
from kbuild.model.changes import Change
from kbuild.model.events import Listener, ignore
from kbuild.model.manifest import Manifest
from kbuild.model.store import Entry
from kbuild.releasing.qualifying import TestMachines, Verified
from kbuild.releasing.report import Comparison, Regression, ReleasedCell
from kbuild.store.catalogs import Store
from kbuild.store.predecessors import download, earlier_wheels, is_same_kind, predecessor
from kbuild.testing.benchmarks import NotComparableError, run_benchmarks
from kbuild.testing.rig import TestOptions
from kbuild.wheel.opening import beside

_MOST_LISTED = 20


class _Speed(Struct, frozen=True):
    """What the benchmarks of one wheel showed, on each of its architectures."""

    results: list[BenchmarkResult] = []
    unchecked: list[str] = []
    untimed: list[str] = []
    errors: list[KbuildError] = []


class Comparer:
    def __init__(self, store: Store, channel: str, machines: TestMachines, untested: bool, notify: Listener) -> None:
        """With `untested`, a benchmark that has no GPU to run on does not hold the release back."""
        self._store = store
        self._channel = channel
        self._machines = machines
        self._untested = untested
        self._notify = notify

    def compare(self, wheels: Sequence[Verified], cells: dict[str, ReleasedCell]) -> dict[str, ReleasedCell]:
        """The wheels take turns, because two benchmarks on one machine would disturb each other."""
        manifests = [wheel.bundle.manifest for wheel in wheels]
        compared = dict(cells)
        for wheel in wheels:
            cell = cells[wheel.cell.id]
            if cell.verify == "pass":
                try:
                    compared[cell.id] = self._compare(wheel, cell, manifests)
                except (KbuildError, OSError) as error:
                    compared[cell.id] = structs.replace(cell, status="failed", error=Failure.of(explained(error)))
        return compared

    def discontinued(self, wheels: Sequence[Verified]) -> list[str]:
        """Name the variants of the channel's last release that have no wheel in this one."""
        manifests = [wheel.bundle.manifest for wheel in wheels]
        if not manifests:
            return []
        earlier = earlier_wheels(self._store, self._channel, manifests[0]).wheels
        last = max((entry.version for entry in earlier), key=Version, default="")
        variants = {entry.variant for entry in earlier if entry.version == last}
        variants.difference_update(manifest.cell.variant for manifest in manifests)
        return [f"{last} has a wheel for {variant}, and this release has none" for variant in sorted(variants)]

    def _compare(self, wheel: Verified, cell: ReleasedCell, release: list[Manifest]) -> ReleasedCell:
        manifest = wheel.bundle.manifest
        earlier = earlier_wheels(self._store, self._channel, manifest)
        old = predecessor(earlier, manifest)
        if old is None:
            why = f"{self._channel} has no earlier wheel to compare it with"
            return structs.replace(cell, comparison=Comparison(unchecked=(why,)))
        # A wheel for a new torch or Python takes nothing away from users whose own kind of wheel goes on.
        is_addition = not is_same_kind(old, manifest) and any(is_same_kind(old, other) for other in release)
        with tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
            path = download(self._store, earlier, old, Path(folder))
            diff = compare(path, wheel.bundle.path, self._notify)
            speed = self._benchmark(wheel, cell, old, path) if cell.status != "failed" else _Speed()
        changes = [change for change in diff.changes if not (is_addition and change.loss)]
        comparison = Comparison(
            file=old.file,
            version=old.version,
            build_changes=tuple(change for change in changes if change.kind == "build"),
            regressions=tuple(accepted(found, manifest) for found in _regressions(changes, speed.results)),
            benchmarks=tuple(speed.results),
            unchecked=(*diff.unknown, *speed.unchecked),
            untimed=tuple(speed.untimed),
        )
        errors = [*_regression_errors(comparison, manifest), *speed.errors]
        if diff.unknown:
            fix = "`kbuild diff` says more. Leave out --against to release without the comparison"
            errors.append(CannotCheckError(f"the wheels cannot be compared: {diff.unknown[0]}", fix=fix))
        cell = structs.replace(cell, comparison=comparison)
        if not errors:
            return cell
        error = min(errors, key=lambda error: isinstance(error, CannotCheckError))
        return structs.replace(cell, status="failed", error=Failure.of(error))

    def _benchmark(self, wheel: Verified, cell: ReleasedCell, old: Entry, path: Path) -> _Speed:
        manifest = wheel.bundle.manifest
        if manifest.recipe.tests.benchmarks.path is None:
            return _Speed(unchecked=["speed was not compared, because the recipe names no benchmarks"])
        speed = _Speed()
        saved = {wheel.code.loaded_by(result.gpu.parsed_capability): result for result in _saved(wheel.bundle, old)}
        for test in cell.tests:
            gpus = self._machines.gpus_for(wheel.code, test.arch, manifest.platform.cpu)
            if test.arch in saved:
                speed.results.append(saved[test.arch])
            elif gpus:
                self._run(wheel.bundle, old, path, structs.replace(self._machines.options, gpu=gpus[0]), speed)
            else:
                speed.untimed.append(test.arch)
                if test.status == "passed" and not self._untested and test.arch not in wheel.outside_fleet:
                    command = f"kbuild benchmark WHEEL --against {self._channel}"
                    fix = f"run `{command}` on one and copy its result beside the wheel, or give --untested REASON"
                    message = f"{self._machines.place} has no GPU to run the benchmarks of {arch_name(test.arch)}"
                    speed.errors.append(CannotCheckError(message, fix=fix))
        for result in speed.results:
            speed.unchecked.extend(_doubts(result))
        return speed

    def _run(self, bundle: Bundle, old: Entry, path: Path, options: TestOptions, speed: _Speed) -> None:
        try:
            speed.results.append(run_benchmarks(bundle, path, options, self._machines.cluster, self._notify).result)
        except KbuildError as error:
            speed.unchecked.append(f"speed was not compared: {error.message}")
            # A wheel for another torch, CUDA or Python often cannot share an environment with the new one.
            is_expected = isinstance(error, NotComparableError) and not is_same_kind(old, bundle.manifest)
            if not is_expected and not (isinstance(error, NotComparableError) and self._untested):
                speed.errors.append(error)


def _saved(bundle: Bundle, old: Entry) -> Iterator[BenchmarkResult]:
    """Yield the results beside the wheel that are for the same two wheels, benchmarks and tolerance."""
    manifest = bundle.manifest
    tests = manifest.tests and manifest.tests.sha256
    wanted = (old.sha256, manifest.wheel.sha256, tests, manifest.recipe.tests.benchmarks.tolerance)
    results = []
    for path in beside(bundle.path, BENCHMARK_SUFFIX):
        result = documents.read(path, BenchmarkResult, BENCHMARK_VERSION, ignore)
        if (result.old.sha256, result.new.sha256, result.tests_sha256, result.tolerance) == wanted:
            results.append(result)
    # Where two kinds of GPU load the same code, the caller keeps the last, so that must be the worst.
    yield from sorted(results, key=lambda result: len(result.with_verdict("slower")))


def _doubts(result: BenchmarkResult) -> Iterator[str]:
    for timing in result.timings:
        if timing.noise > result.tolerance and timing.verdict in ("same", "noisy"):
            yield f"{timing.name} was too noisy to judge: {timing.slowdown:+.1f}%, with {timing.noise:.1f}% of noise"
    for name in result.not_compared:
        yield f"{name} ran on only one of the wheels"


def _regressions(changes: Sequence[Change], results: Sequence[BenchmarkResult]) -> Iterator[Regression]:
    for change in changes:
        if change.regression:
            detail = f"{change.old or 'none'} to {change.new}" if change.new else change.change
            yield Regression(kind=change.regression, name=change.name, detail=detail)
    for result in results:
        for timing in result.with_verdict("slower"):
            old, new, slowdown, noise = timing.columns
            detail = f"{old} to {new} on {result.gpu.name}: {slowdown}, with {noise} of noise"
            yield Regression(kind="speed", name=timing.name, detail=detail)


def accepted(regression: Regression, manifest: Manifest) -> Regression:
    """Give a regression the reason of the first entry of the recipe that accepts it."""
    for entry in manifest.recipe.accepted_regressions:
        is_for_release = entry.version is None or Version(entry.version) == Version(manifest.base_version)
        if is_for_release and entry.kind == regression.kind and _matches(entry.name, regression.name):
            return structs.replace(regression, waiver=entry.reason)
    return regression


def _matches(pattern: str, name: str) -> bool:
    """Only `*` is special, because the names of benchmarks hold brackets."""
    return fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def _regression_errors(comparison: Comparison, manifest: Manifest) -> Iterator[FailedError]:
    standing = [regression for regression in comparison.regressions if regression.waiver is None]
    if not standing:
        return
    lines = [f"{found.kind}: {found.name}: {found.detail}" for found in standing[:_MOST_LISTED]]
    if len(standing) > _MOST_LISTED:
        lines.append(f"and {len(standing) - _MOST_LISTED} more, which the report lists")
    first = standing[0]
    entry = {"kind": first.kind, "name": first.name, "version": manifest.base_version, "reason": "..."}
    lines += ["", "[[accepted_regressions]]", tomli_w.dumps(entry).rstrip()]
    fix = "fix each one, or accept it in the recipe with a table like the one shown"
    message = f"{manifest.wheel.file} is worse than {comparison.version}"
    yield FailedError(message, fix=fix, output="\n".join(lines))
