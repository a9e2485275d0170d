"""What a check reports."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal, get_args

from msgspec import Struct, structs

ErrorCode = Literal[
    "archive-invalid",
    "record-mismatch",
    "metadata-mismatch",
    "tag-mismatch",
    "symbol-version",
    "abi3-violation",
    "exec-stack",
    "elf-damaged",
    "bundled-runtime",
    "cuda-mismatch",
    "torch-abi",
    "missing-sm",
    "driver-too-old",
    "manifest-mismatch",
    "signature-invalid",
    "missing-file",
    "size-cap",
]
WarningCode = Literal["partial-sm", "rpath-leak", "undeclared-library", "underlinked", "torch-unpinned"]
Code = ErrorCode | WarningCode
WARNING_CODES: tuple[WarningCode, ...] = get_args(WarningCode)
CODES: tuple[Code, ...] = (*get_args(ErrorCode), *WARNING_CODES)

Verdict = Literal["pass", "fail", "unknown"]

# How each word of a report is coloured.
TONES = {
    **dict.fromkeys(("pass", "passed", "native", "ok", "built", "cached", "published", "updated", "unchanged"), "good"),
    **dict.fromkeys(("unknown", "jit", "partial", "warning", "untested", "waived"), "doubtful"),
    **dict.fromkeys(("fail", "fails", "failed", "error", "problem"), "bad"),
}


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    severity: Literal["error", "warning"]
    member: str | None
    message: str
    fix: str
    items: tuple[str, ...] = ()  # The symbols, source files or paths at fault.
    waiver: str | None = None  # Why it was accepted. A waived finding fails nothing.

    def fails(self, strict: bool) -> bool:
        return self.waiver is None and (strict or self.severity == "error")


def finding(code: Code, member: str | None, message: str, fix: str, items: Iterable[str] = ()) -> Finding:
    return Finding(
        code=code,
        severity="warning" if code in WARNING_CODES else "error",
        member=member,
        message=message,
        fix=fix,
        items=tuple(items),
    )


class Allowance(Struct, frozen=True):
    """A waiver, from `--allow` or from the wheel's recipe."""

    code: str
    member: str
    reason: str


def waive(found: Finding, allowances: Sequence[Allowance]) -> Finding:
    for allowance in allowances:
        if allowance.code == found.code and fnmatchcase(found.member or "", allowance.member):
            return structs.replace(found, waiver=allowance.reason)
    return found


def some(names: Sequence[str], most: int = 6) -> str:
    """A list for a message, cut short."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
