"""Describes what a command consulted, so that a later build can tell whether all of it is still the same."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping

from kbuild.workspace.steps.launcher import FileStatus, Invocation, Launcher

# This maps each path, and each variable as `$NAME`, to its state, which is one of those below or a digest.
Inputs = dict[str, str]
ABSENT = ""
FOLDER = "folder"
WHOLE_COMMAND = "command"  # As an input, this stands for the exact command and its folder.
# The kernel's clock for file times is coarse, so a file that is younger than this could change and keep its time.
_SETTLED_NS = 20_000_000


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class FileDigests:
    """Finds the state of the sandbox's files. One build hashes each unchanged file only once."""

    def __init__(self) -> None:
        self._known: dict[FileStatus, str] = {}

    def states(self, launcher: Launcher, names: Iterable[str], command: Invocation) -> Inputs:
        return self._states(launcher, names, command)[0]

    def states_since(
        self, launcher: Launcher, names: Iterable[str], command: Invocation, started_ns: int
    ) -> Inputs | None:
        """Return None if a file has changed since the command started, since it may have read either version."""
        states, newest_ns = self._states(launcher, names, command)
        return states if newest_ns < started_ns else None

    def _states(self, launcher: Launcher, names: Iterable[str], command: Invocation) -> tuple[Inputs, int]:
        states: Inputs = {}
        paths = []
        for name in sorted(names):
            if name == WHOLE_COMMAND:
                states[name] = digest(os.fsencode("\0".join([command.cwd, *command.argv])))
            elif name.startswith("$"):
                value = command.env.get(name[1:])
                states[name] = ABSENT if value is None else digest(os.fsencode(value))
            else:
                paths.append(name)
        newest_ns = 0
        for path, status in zip(paths, launcher.look(paths), strict=True):
            if isinstance(status, FileStatus):
                states[path] = self._digest(launcher, path, status)
                newest_ns = max(newest_ns, status.changed_ns)
            else:
                states[path] = FOLDER if status else ABSENT
        return states, newest_ns

    def _digest(self, launcher: Launcher, path: str, status: FileStatus) -> str:
        if known := self._known.get(status):
            return known
        is_settled = time.time_ns() - status.changed_ns > _SETTLED_NS
        found = digest(launcher.read(path) or b"")
        if is_settled:
            self._known[status] = found
        return found


def files_among(states: Mapping[str, str]) -> Inputs:
    return {name: state for name, state in states.items() if name.startswith("/") and state not in (ABSENT, FOLDER)}
