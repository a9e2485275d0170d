"""Manages the cache folder. An entry is a folder that is either whole or absent, and is locked while in use."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from kbuild.model.events import Listener, Notice
from kbuild.system.files import PARTIAL_SUFFIX, locked, remove_tree

Kind = Literal[
    "cells", "objects", "toolchains", "torch", "environments", "sources", "downloads", "projects", "nvrtc", "probes"
]


def cache_root() -> Path:
    if folder := os.environ.get("KBUILD_CACHE_DIR"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kbuild").absolute()


def entry_path(kind: Kind, name: str) -> Path:
    return cache_root() / kind / name


def use_lock(entry: Path) -> Path:
    """Users of an entry share this lock, and whoever removes the entry holds it alone."""
    return cache_root() / "locks" / f"{entry.parent.name}-{entry.name}.use"


@contextlib.contextmanager
def using(kind: Kind, name: str) -> Iterator[Path]:
    """Yield the path of an entry, which need not exist, and keep it from being pruned until the block ends."""
    entry = entry_path(kind, name)
    with locked(use_lock(entry), shared=True):
        # Pruning drops the least recently used first.
        with contextlib.suppress(OSError):
            os.utime(entry)
        yield entry


@contextlib.contextmanager
def filled(kind: Kind, name: str, fill: Callable[[Path], None], notify: Listener) -> Iterator[Path]:
    """Like `using`, but first make a missing entry with `fill`. That happens once, however many kbuilds want it."""
    with using(kind, name) as entry:
        if not entry.is_dir():
            waiting = Notice(f"waiting for another build that is preparing {kind}/{name}")
            with locked(use_lock(entry).with_suffix(".fill"), on_wait=lambda: notify(waiting)):
                if not entry.is_dir():
                    _fill(entry, fill)
        yield entry


def _fill(entry: Path, fill: Callable[[Path], None]) -> None:
    partial = entry.with_name(entry.name + PARTIAL_SUFFIX)
    remove_tree(partial)
    partial.mkdir(parents=True)
    try:
        fill(partial)
        partial.rename(entry)
    finally:
        # An interrupted installer may still be writing. The next attempt clears what is left.
        with contextlib.suppress(OSError):
            remove_tree(partial)
