"""Reads the log of `shipped/trace.c`, which says what a command really read, looked for and wrote."""

import os
import posixpath
from collections.abc import Iterable, Mapping

from msgspec import Struct

from kbuild.model import sandbox as paths

TRACER = "trace.so"
# Everything outside these folders comes from the lock, or is a precompiled header, which has a key of its own.
_CAN_CHANGE = tuple(f"{folder}/" for folder in (paths.SOURCES, paths.BUILD, paths.TOOLS, paths.TEMP))
# The compilers read these to find the current folder, a place for temporary files, and make's job server.
_IDLE_VARIABLES = frozenset({"PWD", "TMPDIR", "TMP", "TEMP", "MAKEFLAGS"})


class Trace(Struct, frozen=True, kw_only=True):
    opened: frozenset[str]  # The files that were opened for reading, including those from the lock.
    consulted: frozenset[str]  # The paths that can change, and were opened, run or looked for, even in vain.
    written: frozenset[str]
    variables: frozenset[str]
    lists_folders: bool  # Whether it listed a folder that can change, so that any new name could affect it.


def tracing_variables(env: Mapping[str, str], log: str, tools: str = paths.TOOLS) -> dict[str, str]:
    added = {"LD_PRELOAD": f"{tools}/{TRACER}"}
    if " " in tools:  # LD_PRELOAD cannot hold a space.
        added = {"LD_PRELOAD": TRACER, "LD_LIBRARY_PATH": tools}
    joined = {name: ":".join(filter(None, [value, env.get(name)])) for name, value in added.items()}
    return {**joined, "KBUILD_TRACE": log}


def can_change(path: str) -> bool:
    return f"{posixpath.normpath(path) if '/.' in path or '//' in path else path}/".startswith(_CAN_CHANGE)


def read_trace(log: bytes, temp: str = paths.TEMP) -> Trace | None:
    """Return None if the tracer was not loaded, or could not write its log. `temp` is the command's TMPDIR."""
    # The letters stand for: read, searched for, written, directory listed, environment variable, and executable.
    entries: dict[str, set[str]] = {letter: set() for letter in "rswdex"}
    for entry in set(os.fsdecode(log).split("\0")):
        entries.get(entry[:1], set()).add(entry[1:])
    if not entries["x"]:
        return None
    written = entries["w"]
    return Trace(
        opened=frozenset(entries["r"] - written),
        consulted=frozenset(filter(can_change, (entries["r"] | entries["s"] | entries["x"]) - written)),
        written=frozenset(filter(can_change, written)),
        variables=frozenset(entries["e"] - _IDLE_VARIABLES),
        lists_folders=any(map(can_change, entries["d"] - {temp})),  # nvcc lists that one to clean up after itself.
    )


def combined(traces: Iterable[Trace]) -> Trace:
    """The trace of several commands, of which the later ones may read what the earlier ones wrote."""
    traces = list(traces)
    written = frozenset[str]().union(*(trace.written for trace in traces))
    return Trace(
        opened=frozenset[str]().union(*(trace.opened for trace in traces)) - written,
        consulted=frozenset[str]().union(*(trace.consulted for trace in traces)) - written,
        written=written,
        variables=frozenset[str]().union(*(trace.variables for trace in traces)),
        lists_folders=any(trace.lists_folders for trace in traces),
    )
