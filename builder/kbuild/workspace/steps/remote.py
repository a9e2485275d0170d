"""A step that travels to another machine with the files that it needs, and what is done with it there."""

import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from kbuild.model.sandbox import TEMP
from kbuild.workspace.steps.inputs import digest
from kbuild.workspace.steps.launcher import FileStatus, Invocation, Launcher, Ran


class Check(Struct, frozen=True):
    """A command whose output must be the same on the other machine as it was here."""

    command: Invocation
    output: str
    digest: str


class RemoteStep(Struct, frozen=True, kw_only=True):
    command: Invocation
    files: dict[str, str]  # The digest of each file, by its path in the sandbox.
    folders: tuple[str, ...]
    outputs: tuple[str, ...]
    check: Check | None


class RemoteResult(Struct, frozen=True):
    ran: Ran
    outputs: dict[str, bytes]


class Workers(Protocol):
    @property
    def cores(self) -> int: ...

    def run(
        self, title: str, step: RemoteStep, peak: int, read: Callable[[str], bytes], cancel: threading.Event
    ) -> tuple[RemoteResult | None, str]:
        """Return what `perform` returned, and the name of the node. `read` gives the contents of one of the files."""


def perform(step: RemoteStep, contents: Mapping[str, bytes], launcher: Launcher) -> RemoteResult | None:
    """Run a step in an empty sandbox. Returns None if it has to run where the whole project is."""
    for folder in step.folders:
        launcher.write(f"{folder}/")
    for path, file_digest in step.files.items():
        launcher.write(path, contents[file_digest])
    if step.check:
        # Links have become copies here, which could change the paths under which the compiler knows its headers.
        launcher.run(step.check.command)
        if digest(launcher.read(step.check.output) or b"") != step.check.digest:
            return None
    ran = launcher.run_traced(step.command)
    if ran.trace is None or left_behind(ran, step.outputs, launcher):
        return None
    outputs = {path: data for path in step.outputs if (data := launcher.read(path)) is not None}
    return RemoteResult(ran, outputs)


def left_behind(ran: Ran, outputs: tuple[str, ...], launcher: Launcher) -> bool:
    """Whether a step has written a lasting file besides its outputs, as `-fstack-usage` does."""
    assert ran.trace
    others = [path for path in ran.trace.written if path not in outputs and not path.startswith(f"{TEMP}/")]
    return any(isinstance(status, FileStatus) for status in launcher.look(others))
