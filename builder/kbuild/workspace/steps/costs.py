"""Describes what each compile cost, and remembers that for the scheduling of later builds."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from kbuild.system.files import write_atomic

# This is assumed for a step that has never run here. A file with a framework's full headers takes 3 GB.
_UNKNOWN_PEAK = 2 << 30
_MARGIN = 1.15


class CompileStep(Struct, frozen=True, kw_only=True):
    name: str  # The program, with the architecture that it compiled for.
    started_at: float  # The time in seconds since 1970.
    seconds: float
    cpu_seconds: float  # For a step from a cache, this is what it cost when it ran.
    peak_memory: int = 0
    cache: Literal["local", "shared"] | None = None  # Where its result was found.
    node: str | None = None  # The node of a cluster that ran it.

    @property
    def program(self) -> str:
        return re.sub(r" (compute|sm)_\w+$", "", self.name)


class CompiledFile(Struct, frozen=True, kw_only=True):
    source: str
    seconds: float  # The time during which any of its steps ran.
    peak_memory: int  # The peak of its largest process, which is what each nvcc thread needs.
    threads: int  # The most steps that ran at once.
    cpu_seconds: float = 0.0
    object_size: int = 0
    cached: bool = False  # Nothing was done for it, or only quick steps such as preprocessing.
    steps: tuple[CompileStep, ...] = ()
    reason: str = ""  # Why its last object could not be used.
    advice: str = ""  # How to make it quicker to compile.


class _Cost(Struct, frozen=True, array_like=True):
    seconds: float
    peak_memory: int


class Costs:
    """All the cells of a project share these, so a new cell learns from the others."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = self._load()

    def peak(self, source: str, step: str) -> int:
        if known := self._known.get(source, {}).get(step):
            return int(known.peak_memory * _MARGIN)
        return max([_UNKNOWN_PEAK, *(cost.peak_memory for steps in self._known.values() for cost in steps.values())])

    def seconds(self, source: str) -> float:
        """A new file counts as the slowest one known."""
        every = self.every_file()
        return every.get(source, max(every.values(), default=0.0))

    def every_file(self) -> dict[str, float]:
        return {source: sum(cost.seconds for cost in steps.values()) for source, steps in self._known.items()}

    def learn(self, files: Iterable[CompiledFile]) -> None:
        measured = [(file.source, step) for file in files if not file.cached for step in file.steps if not step.cache]
        if not measured:
            return
        known = self._load()  # Another cell may have finished meanwhile.
        for source, step in measured:
            known.setdefault(source, {})[step.name] = _Cost(step.cpu_seconds, step.peak_memory)
        self._known = known
        write_atomic(self._path, msgspec.json.encode(known))

    def _load(self) -> dict[str, dict[str, _Cost]]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, dict[str, _Cost]])
        except (OSError, msgspec.DecodeError):
            return {}
