"""The report that `release` returns."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from kbuild.compiling.report import CellResult, Failure
from kbuild.model.arch import arch_name, sorted_archs
from kbuild.model.benchmark import BenchmarkResult
from kbuild.model.changes import Change, RegressionKind
from kbuild.model.findings import Finding, Verdict
from kbuild.model.fleet import Fit
from kbuild.model.fleet import Status as FitStatus
from kbuild.model.receipt import FailedRun, Receipt
from kbuild.publishing.report import Published

# "untested" holds a release back. "waived" is untested too, but a reason was given, so it does not.
Status = Literal["passed", "waived", "untested", "failed"]


class ArchTest(Struct, frozen=True, kw_only=True):
    arch: str
    status: Status
    receipt: Receipt | None = None
    error: Failure | None = None  # This says why the architecture did not pass.
    started_at: float | None = None  # This is None if nothing ran this time.
    seconds: float = 0.0
    node: str | None = None
    waiver: str = ""  # This says why it may be published with no pass.
    waived_failures: tuple[FailedRun, ...] = ()


class Regression(Struct, frozen=True, kw_only=True):
    kind: RegressionKind
    name: str
    detail: str
    waiver: str | None = None  # The recipe accepts it for this reason.


class Comparison(Struct, frozen=True, kw_only=True):
    """How a wheel differs from its predecessor."""

    file: str | None = None  # This is the predecessor, or None if there is none.
    version: str | None = None
    build_changes: tuple[Change, ...] = ()
    regressions: tuple[Regression, ...] = ()
    benchmarks: tuple[BenchmarkResult, ...] = ()
    unchecked: tuple[str, ...] = ()
    untimed: tuple[str, ...] = ()  # No GPU was at hand to run the benchmarks of these architectures.

    @property
    def status(self) -> str:
        if self.file is None:
            return "unchecked"
        if self.regressions:
            return "accepted" if all(regression.waiver for regression in self.regressions) else "worse"
        return "no worse"


class ServedMachine(Struct, frozen=True, kw_only=True):
    """One machine of the fleet, with the wheel that it gets."""

    gpu: str
    status: FitStatus
    cell: str | None = None  # This is None if no wheel fits.
    arch: str | None = None  # The machine loads this architecture of the wheel.
    tests: Status | None = None
    reasons: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()


class ReleasedCell(Struct, frozen=True, kw_only=True):
    id: str
    status: Status
    build: CellResult
    verify: Verdict | None = None  # This is None if there is no wheel.
    error: Failure | None = None  # This is an error of building, verifying or comparing, not of testing.
    findings: tuple[Finding, ...] = ()
    code_sizes: dict[str, int] = {}  # Each target has this many bytes of GPU code.
    fleet: dict[str, Fit] = {}
    tests: tuple[ArchTest, ...] = ()
    published: Published | None = None
    comparison: Comparison | None = None  # Only --against makes one.

    @property
    def waived_failures(self) -> list[FailedRun]:
        """The store may know of failures whose receipts are not in the output folder."""
        stored = self.published.failures if self.published else ()
        return [*stored, *(failure for test in self.tests for failure in test.waived_failures)]


class Phase(Struct, frozen=True, kw_only=True):
    name: Literal["build", "verify", "test", "compare", "publish"]
    started_at: float
    seconds: float


class ReleaseReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    name: str
    version: str
    commit: str | None
    suite: str
    untested_reason: str | None
    dry_run: bool
    cells: tuple[ReleasedCell, ...]
    phases: tuple[Phase, ...]
    error: Failure | None  # This says why nothing was published.
    page: str  # This is the path of the HTML report.
    store: str | None = None  # This and the channel are None for a release to index servers.
    channel: str | None = None
    against: str | None = None
    machines: dict[str, ServedMachine] = {}
    caveats: tuple[str, ...] = ()  # Each names something that was waived or left unchecked.

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def outcome(self) -> str:
        if self.error:
            return "not published"
        return "ready to publish" if self.dry_run else "published"

    @property
    def destination(self) -> str:
        return f"channel {self.channel} of {self.store}" if self.store else "index servers"

    @property
    def reservations(self) -> str:
        """These words follow the outcome in a headline."""
        if any(cell.waived_failures for cell in self.cells):
            return ", with failed tests waived"
        if any(test.status == "waived" for cell in self.cells for test in cell.tests):
            return ", with tests waived"
        return ", with checks waived or left undone" if self.caveats else ""


def untimed_note(archs: Iterable[str]) -> str:
    return f"speed was not compared, for lack of a GPU, on {', '.join(map(arch_name, sorted_archs(archs)))}"


def table_row(cell: ReleasedCell, report: ReleaseReport) -> dict[str, list[tuple[str, str]]]:
    """Return a cell's row for the terminal and the page. Each column has pairs of a coloured status and its detail."""
    detail = f" {cell.build.seconds:.0f} s" if cell.build.status == "built" else ""
    row: dict[str, list[tuple[str, str]]] = {
        "build": [(cell.build.status, f" ({cell.build.cache})" if cell.build.cache else detail)],
        "verify": [(cell.verify, "")] if cell.verify else [],
        "tests": [(test.status, f" {arch_name(test.arch)}{_coverage_note(test)}") for test in cell.tests],
    }
    if report.against:
        row["comparison"] = []
    if cell.comparison:
        status = cell.comparison.status
        word = "against" if status == "accepted" else "than"
        row["comparison"] = [(status, f" {word} {cell.comparison.version}" if cell.comparison.version else "")]
    prefix = "would be " if report.dry_run else ""
    return row | {"store": [(prefix + cell.published.action, "")] if cell.published else []}


def _coverage_note(test: ArchTest) -> str:
    coverage = test.receipt.coverage if test.receipt else None
    return f" ({coverage.summary})" if coverage and not coverage.not_observed else ""
