"""What a stage tells its caller while it works. Events may come from any thread."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class Progress(Struct, frozen=True):
    task: str
    status: str = ""
    done: int = 0
    total: int | None = None
    unit: Literal["steps", "bytes"] = "steps"
    finished: bool = False


class Notice(Struct, frozen=True):
    text: str
    warning: bool = False


Event = Progress | Notice
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of a caller who wants no progress."""
