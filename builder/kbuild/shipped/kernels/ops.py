"""Loads this kernel's library, and offers its operators as `ops`. kbuild generated this module."""

from pathlib import Path

import torch

_NAMESPACE = "@NAMESPACE@"


def _load() -> None:
    library = Path(__file__).with_name(f"{_NAMESPACE}.so")
    # A process may import both the wheel and its export, and registering a namespace twice would abort it.
    if any(Path(loaded).name == library.name for loaded in torch.ops.loaded_libraries):
        return
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise ImportError(f"{library} cannot be loaded: {error.__cause__ or error}") from error


def add_op_namespace_prefix(op_name: str) -> str:
    """Return an operator's full name, as `torch.library` wants it."""
    return f"{_NAMESPACE}::{op_name}"


_load()
ops = getattr(torch.ops, _NAMESPACE)
