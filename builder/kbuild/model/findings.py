"""A finding is one fault that a check found in a wheel."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal, get_args

from msgspec import Struct, structs

from kbuild.errors import UsageError, suggestion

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
    "undefined-symbol",
    "missing-sm",
    "driver-too-old",
    "manifest-mismatch",
    "signature-invalid",
    "missing-file",
    "size-cap",
    "wheel-format",
    "entry-point",
    "module-init",
    "not-executable",
    "missing-library",
    "path-conflict",
]
WarningCode = Literal[
    "partial-sm",
    "rpath-leak",
    "undeclared-library",
    "underlinked",
    "torch-unpinned",
    "page-size",
    "unreachable-library",
    "shared-path",
    "two-cuda-majors",
    "unmatched-torch",
    "command-not-executable",
    "debug-code",
]
Code = ErrorCode | WarningCode
WARNING_CODES: tuple[WarningCode, ...] = get_args(WarningCode)
CODES: tuple[Code, ...] = (*get_args(ErrorCode), *WARNING_CODES)
# A wheel that is checked by itself never gets these.
CODES_OF_SEVERAL_DISTRIBUTIONS: tuple[Code, ...] = (
    "missing-library",
    "path-conflict",
    "shared-path",
    "two-cuda-majors",
    "unmatched-torch",
)

Verdict = Literal["pass", "fail", "unknown"]

# A report colours each status by its tone.
TONES = {
    **dict.fromkeys(("pass", "passed", "native", "ok", "built", "cached", "published", "updated", "unchanged"), "good"),
    **dict.fromkeys(("unknown", "jit", "partial", "warning", "untested", "waived"), "doubtful"),
    **dict.fromkeys(("fail", "fails", "failed", "error", "problem"), "bad"),
    "same": "good",
    "faster": "good",
    "noisy": "doubtful",
    "slower": "bad",
    "worse": "bad",
    "no worse": "good",
    "accepted": "doubtful",
    "unchecked": "doubtful",
}


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    severity: Literal["error", "warning"]
    member: str | None
    message: str
    fix: str
    items: tuple[str, ...] = ()  # These are the symbols, source files or paths at fault.
    waiver: str | None = None  # This says why it was accepted. A waived finding fails nothing.

    def fails(self, strict: bool) -> bool:
        return self.waiver is None and (strict or self.severity == "error")


def finding(code: Code, member: str | None, message: str, fix: str, items: Iterable[str] = ()) -> Finding:
    severity: Literal["error", "warning"] = "warning" if code in WARNING_CODES else "error"
    return Finding(code=code, severity=severity, member=member, message=message, fix=fix, items=tuple(items))


def verdict_of(*, failed: bool, unknown: bool) -> Verdict:
    if failed:
        return "fail"
    return "unknown" if unknown else "pass"


class Allowance(Struct, frozen=True):
    """A waiver, from `--allow` or from the wheel's recipe."""

    code: str
    member: str
    reason: str

    def covers(self, code: str, member: str | None) -> bool:
        return self.code == code and fnmatchcase(member or "", self.member)


def parse_allowance(text: str) -> Allowance:
    code, _, member = text.partition(":")
    if (code := code.strip().lower()) not in CODES:
        raise UsageError(f"'{code}' is not a finding's code", where="--allow", fix=suggestion(code, CODES))
    return Allowance(code, member or "*", f"--allow {text}")


def waive(found: Finding, allowances: Sequence[Allowance]) -> Finding:
    for allowance in allowances:
        if allowance.covers(found.code, found.member):
            return structs.replace(found, waiver=allowance.reason)
    return found


def some(names: Sequence[str], most: int = 6) -> str:
    """Join the first few names for a message, and count the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
