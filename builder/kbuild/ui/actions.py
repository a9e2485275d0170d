"""What CI systems show beside a log: folds, and the step summary of GitHub Actions."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from kbuild.ui.console import printable


def folds() -> bool:
    return "true" in (os.environ.get("GITHUB_ACTIONS"), os.environ.get("GITLAB_CI"))


@contextlib.contextmanager
def folded(title: str) -> Iterator[None]:
    """Around what is written to stderr."""
    github = os.environ.get("GITHUB_ACTIONS") == "true"

    def mark(own: str, section: str) -> None:
        sys.stderr.write(f"{own}\n" if github else f"\x1b[0Ksection_{section.format(int(time.time()))}\n")
        sys.stderr.flush()

    mark(f"::group::{title}", f"start:{{}}:kbuild[collapsed=true]\r\x1b[0K{title}")
    try:
        yield
    finally:
        mark("::endgroup::", "end:{}:kbuild\r\x1b[0K")


def summarise(title: str, headings: Iterable[str], rows: Iterable[Iterable[object]], note: str = "") -> None:
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    head, *body = ("| " + " | ".join(map(_plain, row)) + " |" for row in (headings, *rows))
    lines = [f"### {_plain(title)}", "", head, "|" + "---|" * (head.count(" | ") + 1), *body, "", _plain(note), ""]
    with contextlib.suppress(OSError), Path(path).open("a", encoding="utf-8") as file:  # It must not fail the work.
        file.write("\n".join(lines))


def _plain(value: object) -> str:
    """Markdown that shows just this text."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#!:]", lambda found: "\\" + found[0], printable(str(value)))
