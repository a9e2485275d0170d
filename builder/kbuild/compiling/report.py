"""The report that a build returns."""

from typing import Literal

from msgspec import Struct

from kbuild.errors import FailedError, KbuildError
from kbuild.model.diagnostics import Diagnostic
from kbuild.model.findings import Finding
from kbuild.workspace.steps.costs import CompiledFile

Origin = Literal["local", "shared", "out"]


class GateError(FailedError):
    def __init__(self, message: str, findings: tuple[Finding, ...]) -> None:
        super().__init__(message)
        self.findings = findings


class Failure(Struct, frozen=True, kw_only=True):
    kind: str  # "failed", "usage" or "cannot-check"
    message: str
    where: str
    fix: str
    output: str

    @staticmethod
    def of(error: KbuildError) -> "Failure":
        return Failure(kind=error.kind, message=error.message, where=error.where, fix=error.fix, output=error.output)


class CellResult(Struct, frozen=True, kw_only=True):
    id: str
    sm: str
    status: Literal["built", "cached", "failed"]
    seconds: float = 0.0
    started_at: float | None = None  # The time in seconds since 1970.
    cache: Origin | None = None  # Where a cached cell was found.
    node: str | None = None  # The node of a cluster that built it, or that did most of its compiling.
    wheel: str | None = None  # The file's name.
    path: str | None = None
    manifest: str | None = None
    sha256: str | None = None
    size: int | None = None
    runner: str | None = None
    log: str | None = None
    files: tuple[CompiledFile, ...] = ()
    findings: tuple[Finding, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()  # The compilers' warnings and notes, even if the cell was cached.
    error: Failure | None = None
    lock_incomplete: bool = False  # It failed because it asked for something that `kbuild lock` can pin.


class BuildReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    cells: tuple[CellResult, ...]
    trace: str | None = None  # The file that shows each step on a timeline, if anything was compiled.
    installed: str | None = None  # The interpreter that --install put the wheel into.

    @property
    def ok(self) -> bool:
        return all(cell.status != "failed" for cell in self.cells)
