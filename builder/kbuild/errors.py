"""The errors that the library raises. Each class has its own exit code of the command line."""

import errno
from collections.abc import Iterable

DISK_FULL = "the disk is full: free some space, with `kbuild cache prune` for instance"


class KbuildError(Exception):
    """An error says what happened, where, and what to do. `output` is what a failed tool printed."""

    kind = "failed"

    def __init__(self, message: str, *, where: object = "", fix: str = "", output: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.where = str(where)
        self.fix = fix
        self.output = output

    def __str__(self) -> str:
        parts = [self.message, self.where and f"in {self.where}", self.fix and f"fix: {self.fix}"]
        return "\n".join(part for part in (*parts, self.output) if part)


class FailedError(KbuildError):
    """A build, download, check or test ran and failed."""

    @staticmethod
    def of(error: OSError) -> "FailedError":
        fixes = {
            errno.ENOSPC: DISK_FULL,
            errno.EDQUOT: "the disk quota is used up: free some space, or move the cache with KBUILD_CACHE_DIR",
        }
        fix = fixes.get(error.errno or 0, "check that path and its permissions")
        return FailedError(error.strerror or str(error), where=error.filename or "", fix=fix)


class UsageError(KbuildError):
    """The arguments or the configuration are wrong, or a file that they name is missing."""

    kind = "usage"


class CannotCheckError(KbuildError):
    """The work could not be done here, because a GPU, runner or test is missing or a format is too new."""

    kind = "cannot-check"


class NothingToCompareError(CannotCheckError):
    """A wheel has no benchmarks, or no predecessor that could be expected to run them."""


def explained(error: KbuildError | OSError) -> KbuildError:
    return error if isinstance(error, KbuildError) else FailedError.of(error)


def suggestion(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a fix that offers the nearest known name. If none is near, it is `otherwise` or a list of them all."""
    import difflib

    names = list(known)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean '{nearest[0]}'?"
    return otherwise or f"use one of: {', '.join(names)}"
