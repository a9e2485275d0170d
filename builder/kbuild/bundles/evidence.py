"""Decides which of a bundle's receipts count as passes, and which failures still stand."""

from pathlib import Path

from msgspec import Struct

from kbuild.bundles.bundle import Bundle
from kbuild.errors import FailedError
from kbuild.model.events import Listener, Notice
from kbuild.model.manifest import Manifest
from kbuild.model.receipt import FailedRun, GpuCode, Receipt
from kbuild.model.recipe import DEFAULT_SUITES, Sanitizer, suite_args

GPU_SUITES = ("smoke", "bounded", "full")  # Each suite includes the ones before it.


class Run(Struct, frozen=True):
    """A receipt, with the file that it was read from."""

    path: Path
    data: bytes
    receipt: Receipt

    @property
    def lasting_name(self) -> str:
        return self.receipt.lasting_name(self.data)


class Evidence(Struct, frozen=True):
    """What the receipts of a bundle show."""

    code: GpuCode
    failures: list[Run] = []  # No later pass has cleared these.
    passed: list[Run] = []  # These passes are of the same bytes. Even one that does not count can clear a failure.
    passes: dict[str, Receipt] = {}  # The key is the architecture that was tested. The largest suite is kept.
    files: dict[str, bytes] = {}  # Every pass that counts, under its name in a store.
    # These architectures have passed, but do not count until they pass under the sanitizers that the recipe requires.
    unsanitized: dict[str, list[Sanitizer]] = {}

    def failures_of(self, arch: str) -> list[Receipt]:
        """A failure on a machine that loads none of the wheel's GPU code counts against every architecture."""
        failed = [run.receipt for run in self.failures]
        return [receipt for receipt in failed if self.code.loaded_by(receipt.capability) in (arch, None)]


def tested_architecture(receipt: Receipt, code: GpuCode, minimum_suite: str = "smoke") -> str | None:
    """Return the architecture for which a receipt of the wheel counts as a pass, if it counts for any."""
    suites = GPU_SUITES[GPU_SUITES.index(minimum_suite) :]
    if receipt.verdict == "pass" and receipt.qualifies and receipt.counts.passed > 0 and receipt.suite in suites:
        return code.loaded_by(receipt.capability)
    return None


def coverage_shortfall(receipt: Receipt, manifest: Manifest) -> str:
    """Say how a pass on a GPU falls short of the share of kernels that the recipe demands, if it does."""
    wanted = manifest.recipe.tests.kernel_coverage
    coverage = receipt.coverage
    if not wanted or (coverage and coverage.total and 100 * coverage.ran >= wanted * coverage.total):
        return ""
    shown = coverage.summary if coverage else "it does not say which kernels ran"
    return f"the recipe demands that {wanted:g}% of the kernels run, and {shown}"


def read_runs(bundle: Bundle, notify: Listener) -> list[Run]:
    """Read the receipts of these bytes, the latest first. A run that lies there under two names is read once."""
    wheel = bundle.manifest.wheel
    runs: dict[bytes, Run] = {}
    for path, data, receipt in bundle.receipts(notify):
        if (receipt.wheel.file, receipt.wheel.sha256) == (wheel.file, wheel.sha256):
            runs.setdefault(data, Run(path, data, receipt))
        else:
            notify(Notice(f"{path.name} is for other bytes, so it does not count", warning=True))
    return sorted(runs.values(), key=lambda run: run.receipt.finished_at, reverse=True)


def standing_failures(runs: list[Run]) -> list[Run]:
    """A failure stands even if the tests have changed since, so that editing them is not enough to hide it."""
    failed = [run for run in runs if run.receipt.verdict != "pass"]
    return [run for run in failed if not any(FailedRun.of(run.receipt).is_cleared_by(later.receipt) for later in runs)]


def read_evidence(bundle: Bundle, code: GpuCode, minimum_suite: str, notify: Listener) -> Evidence:
    runs = read_runs(bundle, notify)
    evidence = Evidence(code, standing_failures(runs), [run for run in runs if run.receipt.verdict == "pass"])
    sanitized = set()
    for run in evidence.passed:
        receipt = run.receipt
        if objection := _objection(receipt, bundle.manifest):
            notify(Notice(f"{run.path.name} {objection}, so it does not count", warning=True))
        elif receipt.sanitizer:
            sanitized.add((code.loaded_by(receipt.capability), receipt.sanitizer))
            evidence.files[run.lasting_name if receipt.file_name in evidence.files else receipt.file_name] = run.data
        elif arch := tested_architecture(receipt, code, minimum_suite):
            best = evidence.passes.get(arch, receipt)
            evidence.passes[arch] = max(best, receipt, key=lambda passed: GPU_SUITES.index(passed.suite))
            evidence.files[run.lasting_name if receipt.file_name in evidence.files else receipt.file_name] = run.data
    for arch in list(evidence.passes):
        if missing := [tool for tool in bundle.manifest.recipe.tests.sanitize if (arch, tool) not in sanitized]:
            del evidence.passes[arch]
            evidence.unsanitized[arch] = missing
    return evidence


def _objection(receipt: Receipt, manifest: Manifest) -> str:
    if manifest.tests is None or receipt.tests_sha256 != manifest.tests.sha256:
        return "was made with other tests"
    for suite in DEFAULT_SUITES:
        if suite == receipt.suite and receipt.suite_args not in (None, suite_args(manifest.recipe.tests, suite)):
            return f"was made with other arguments for the {suite} suite"
    if receipt.gpu and not receipt.sanitizer and (shortfall := coverage_shortfall(receipt, manifest)):
        return f"falls short: {shortfall}"
    return ""


def suite_failed(file: str, failure: FailedRun, where: object, output: str = "") -> FailedError:
    fix = (
        "fix the cause. If the machine was at fault, pass that suite in the same conditions,"
        " or give --waive-failures REASON. --untested does not waive a failure"
    )
    return FailedError(f"{file} {failure.summary}", where=where, fix=fix, output=output or failure.problem)
