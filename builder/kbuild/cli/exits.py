"""Exit codes."""

from collections.abc import Iterable

PASSED, FAILED, USAGE, CANNOT_CHECK = 0, 1, 2, 3
BY_VERDICT = {"pass": PASSED, "fail": FAILED, "unknown": CANNOT_CHECK}


def exit_code(kind: str) -> int:
    """Of a kind of error."""
    return {"usage": USAGE, "cannot-check": CANNOT_CHECK}.get(kind, FAILED)


def worst(codes: Iterable[int]) -> int:
    """A failure outranks what could not be checked."""
    return min(filter(None, codes), default=PASSED)
