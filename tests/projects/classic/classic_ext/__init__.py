"""Does not mention the guard, so kbuild adds it."""

from ._C import twice

__all__ = ["twice"]
