"""Renders reports. Text from wheels, recipes and compilers never becomes markup, an escape or a CI command."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kbuild.ui import (
        builds,
        ci,
        contents,
        developing,
        errors,
        findings,
        progress,
        releases,
        setup,
        stores,
        testing,
        timing,
    )

__all__ = [
    "builds",
    "ci",
    "contents",
    "developing",
    "errors",
    "findings",
    "progress",
    "releases",
    "setup",
    "stores",
    "testing",
    "timing",
]


def __getattr__(name: str) -> object:
    # Each module is imported on first use, so that `kbuild --help` does not load rich.
    if name not in __all__:
        raise AttributeError(f"module 'kbuild.ui' has no attribute '{name}'")
    return importlib.import_module(f"kbuild.ui.{name}")
