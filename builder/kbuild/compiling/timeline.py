"""Keeps what the last build did for each file, and writes it as a trace that Perfetto opens."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from kbuild.compiling.report import CellResult
from kbuild.system.files import write_atomic
from kbuild.workspace.steps.costs import CompiledFile, CompileStep

TRACE = "trace.json"
_FILES = "files.json"
_THIS_MACHINE = "this machine"


def keep_files(cell_folder: Path, files: Sequence[CompiledFile]) -> None:
    write_atomic(cell_folder / _FILES, msgspec.json.encode(files))


def kept_files(state_folder: Path) -> dict[str, tuple[CompiledFile, ...]]:
    """The files of each cell's last build, by the name of the cell's folder."""
    found = {}
    for path in sorted(state_folder.glob(f"*/{_FILES}")):
        try:
            found[path.parent.name] = msgspec.json.decode(path.read_bytes(), type=tuple[CompiledFile, ...])
        except msgspec.DecodeError:  # Another version of kbuild wrote it.
            continue
    return found


def trace_of(cells: Sequence[CellResult]) -> bytes:
    """This is Chrome's trace event format. Each machine is a process, and its steps fill as few rows as they can."""
    start = min(cell.started_at or 0.0 for cell in cells)
    events = [_name(0, "cells")]
    for row, cell in enumerate(cells):
        events.append(
            _slice(cell.id, (0, row), (cell.started_at or 0.0) - start, cell.seconds, {"status": cell.status})
        )
    steps = sorted(_steps_that_ran(cells), key=lambda found: (found[2].node or "", found[2].started_at))
    for process, (node, on_node) in enumerate(itertools.groupby(steps, lambda found: found[2].node), start=1):
        events.append(_name(process, node or _THIS_MACHINE))
        free_at: list[float] = []
        for cell, file, step in on_node:
            row = next((row for row, time in enumerate(free_at) if time <= step.started_at), len(free_at))
            free_at[row : row + 1] = [step.started_at + step.seconds]
            details = {"cell": cell.id, "CPU seconds": step.cpu_seconds, "peak memory": step.peak_memory}
            name = f"{step.name}: {file.source}"
            events.append(_slice(name, (process, row), step.started_at - start, step.seconds, details))
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"})


def _steps_that_ran(cells: Sequence[CellResult]) -> Iterator[tuple[CellResult, CompiledFile, CompileStep]]:
    for cell in cells:
        for file in cell.files:
            yield from ((cell, file, step) for step in file.steps if not step.cache)


def _name(process: int, name: str) -> dict[str, object]:
    return {"ph": "M", "name": "process_name", "pid": process + 1, "args": {"name": name}}


def _slice(name: str, place: tuple[int, int], start: float, seconds: float, details: object) -> dict[str, object]:
    process, row = place
    # Perfetto takes a thread's id to be unique among all processes.
    ids = {"pid": process + 1, "tid": (process + 1) * 10_000 + row}
    return {"ph": "X", "name": name, **ids, "ts": round(start * 1e6), "dur": round(seconds * 1e6), "args": details}
