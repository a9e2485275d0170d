"""Runs one suite of a bundle, on this machine or on a node of a cluster, and writes the receipt beside the wheel."""

import contextlib
import time
from datetime import datetime, timezone

from msgspec import Struct, structs

from kbuild.bundles.bundle import Bundle
from kbuild.bundles.evidence import coverage_shortfall, read_runs, standing_failures
from kbuild.cluster.tasks import Cluster
from kbuild.errors import CannotCheckError, KbuildError, UsageError, suggestion
from kbuild.host.python import find_interpreter
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.manifest import Manifest
from kbuild.model.receipt import RECEIPT_VERSION, Coverage, FailedRun, Receipt
from kbuild.model.recipe import DEFAULT_SUITES, SuiteName, suite_args
from kbuild.testing.coverage import coverage_of, require_gpu_work
from kbuild.testing.launches import Launches, LaunchLog
from kbuild.testing.remote import on_cluster
from kbuild.testing.rig import Rig, TestOptions, rig_for
from kbuild.testing.suite import Outcome, run_suite
from kbuild.version import __version__
from kbuild.wheel.kernels import read_kernels
from kbuild.wheel.opening import read_wheels


class TestReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    receipt: Receipt
    receipt_path: str  # This is empty for a partial run, whose receipt is not kept.
    output: str  # This is the end of pytest's output.
    node: str | None = None  # On a cluster, this node ran the suite.
    shortfall: str = ""  # The suite passed, but it falls short of the recipe's kernel coverage in this way.


def suite_name(suite: str) -> SuiteName:
    for name in DEFAULT_SUITES:
        if name == suite.lower():
            return name
    raise UsageError(f"there is no suite '{suite}'", fix=suggestion(suite, DEFAULT_SUITES))


def run_tests(bundle: Bundle, options: TestOptions, cluster: Cluster | None, notify: Listener) -> TestReport:
    node = None
    if cluster:
        (receipt, output), node = on_cluster(cluster, _run_here, bundle, options, notify)
    else:
        receipt, output = _run_here(bundle, options, notify)
    if options.pytest_args:
        return TestReport(receipt=receipt, receipt_path="", output=output, node=node)
    shortfall = coverage_shortfall(receipt, bundle.manifest) if receipt.qualifies else ""
    if shortfall:
        receipt = structs.replace(receipt, qualifies=False)
    path = bundle.add_receipt(receipt)
    if receipt.verdict == "pass":
        _warn_of_standing_failures(bundle, notify)
    return TestReport(receipt=receipt, receipt_path=str(path), output=output, node=node, shortfall=shortfall)


def _warn_of_standing_failures(bundle: Bundle, notify: Listener) -> None:
    with contextlib.suppress(KbuildError):  # `publish` reports a damaged receipt.
        for run in standing_failures(read_runs(bundle, ignore)):
            notify(
                Notice(f"the wheel is still held back, because it {FailedRun.of(run.receipt).summary}", warning=True)
            )


def _run_here(bundle: Bundle, options: TestOptions, notify: Listener) -> tuple[Receipt, str]:
    started = time.monotonic()
    manifest = bundle.manifest
    suite = options.suite
    coverage = None
    with rig_for(bundle, options, notify) as rig:
        environment, unmet = rig.install(rig.wheel, notify)
        torch = find_interpreter(environment.python).torch
        log = rig.gpu and LaunchLog(environment, rig.gpu, unobserved=_why_not_observed(manifest, options))
        ready = time.monotonic()
        found = f"torch {torch.version}" if torch else "no torch"
        notify(Notice(f"environment ready in {ready - started:.1f} s, with {found}"))
        outcome = (
            Outcome(unmet)
            if unmet
            else run_suite(
                environment,
                manifest,
                suite,
                notify,
                timeout=options.timeout,
                sanitizer=options.sanitizer,
                pytest_args=options.pytest_args,
            )
        )
        if not outcome.problems:
            _require_a_test(outcome, rig, options, notify)
        if log and not outcome.problems:
            launches = log.read()
            coverage = _coverage(rig, launches)
            if not options.pytest_args:
                require_gpu_work(coverage, launches, suite, outcome.output)

    assert manifest.tests
    receipt = Receipt(
        schema_version=RECEIPT_VERSION,
        wheel=manifest.wheel,
        tests_sha256=manifest.tests.sha256,
        suite=suite,
        verdict="fail" if outcome.problems else "pass",
        qualifies=coverage is not None and not (rig.python.is_emulated or options.sanitizer or options.pytest_args),
        problems=tuple(outcome.problems),
        counts=outcome.counts,
        gpu=rig.gpu,
        python=rig.python.version,
        torch=torch.version if torch else "",
        torch_source="locked" if rig.locked_torch else "borrowed",
        kbuild_version=__version__,
        finished_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        setup_seconds=round(ready - started, 2),
        test_seconds=round(time.monotonic() - ready, 2),
        emulated=rig.python.is_emulated,
        suite_args=suite_args(manifest.recipe.tests, suite),
        coverage=coverage,
        sanitizer=options.sanitizer or "",
    )
    return receipt, outcome.output


def _why_not_observed(manifest: Manifest, options: TestOptions) -> str:
    if options.sanitizer:
        return "a process can have only one of CUPTI and compute-sanitizer"
    return "" if manifest.recipe.tests.observe_kernels else "the recipe sets tests.observe_kernels = false"


def _require_a_test(outcome: Outcome, rig: Rig, options: TestOptions, notify: Listener) -> None:
    suite = options.suite
    if outcome.counts.passed:
        return
    message = f"no test of the {suite} suite ran ({outcome.counts.skipped} skipped)"
    if not rig.python.is_emulated:
        fix = f"mark tests with @pytest.mark.{suite}, or see why they skip"
        if {"--co", "--collect-only"}.intersection(options.pytest_args):
            fix = "leave out --collect-only to run the tests that pytest listed"
        elif options.pytest_args:
            fix = "your arguments select only within that suite, so give --suite full to select among all tests"
        raise CannotCheckError(message, fix=fix, output=outcome.output)
    notify(Notice(f"{message}, so only the import was checked", warning=True))


def _coverage(rig: Rig, launches: Launches) -> Coverage:
    kernels = []
    if rig.gpu and not launches.not_observed:
        (facts,) = read_wheels([rig.wheel], ignore)
        found = read_kernels(rig.wheel, facts, rig.gpu.parsed_capability)
        if found.unreadable:
            raise CannotCheckError(
                f"the wheel cannot be read: {found.unreadable[0]}", fix="set tests.observe_kernels = false"
            )
        kernels = found.kernels
    return coverage_of(kernels, launches, compiles_at_run_time=not rig.manifest.cell.archs)
