"""A change is one difference between an old wheel and a new one."""

from typing import Literal

from msgspec import Struct

# These are the ways in which a wheel can be worse than the one before it. Only a benchmark can show the last.
RegressionKind = Literal["loss", "spill", "occupancy", "kernel", "speed"]


class Change(Struct, frozen=True):
    kind: Literal["sm", "library", "file", "floor", "machines", "needs", "size", "kernel", "build"]
    change: Literal["lost", "gained", "raised", "lowered", "grew", "shrank", "changed"]
    name: str
    old: str | None = None
    new: str | None = None
    loss: bool = False  # This is true if something that worked with the old wheel cannot work with the new one.
    regression: RegressionKind | None = None  # `release --against` holds a wheel back for such a change.
