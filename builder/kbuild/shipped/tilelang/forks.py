"""Runs a script's pieces of work in forked processes, and stops them all at the first failure.

Each piece has a process of its own, so that its result depends on no other, and a crash can be blamed on it.
"""

import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

DONE = "kbuild: done "  # A line that starts so tells kbuild that a result is ready.


class Unsupported(Exception):
    """The project does something that kbuild cannot compile ahead of time."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix


@dataclass(frozen=True)
class Work:
    name: str  # The result is written to NAME.json.
    subject: int | str  # A failure is blamed on this task or call.
    function: Callable[[], Any]


@dataclass(frozen=True)
class Forks:
    results: Path
    processes: int
    own_folders: Sequence[str]  # A traceback shows only the files in these, which are the user's.

    def run(self, works: Sequence[Work], *, report: bool = False) -> None:
        waiting = list(works)
        running: dict[int, Work] = {}
        while waiting or running:
            while waiting and len(running) < self.processes:
                work = waiting.pop(0)
                running[self._start(work)] = work
            child, status = os.wait()
            if child not in running:  # The project's own code started it.
                continue
            work = running.pop(child)
            if status or not self._path(work.name).exists():
                for other in running:
                    os.kill(other, signal.SIGKILL)
                self._stop(work.subject, self.read(f"{work.name}.failed") or {"crashed": True})
            if report:
                done = len(works) - len(waiting) - len(running)
                sys.stdout.write(f"\n{DONE}{work.name} {done} {len(works)}\n")

    def attempt(self, subject: int | str, function: Callable[[], Any]) -> Any:
        """Do a piece of work in this process, because the later ones need what it leaves behind."""
        try:
            return function()
        except (Exception, SystemExit) as error:
            self._stop(subject, self._describe(error))

    def read(self, name: str) -> Any:
        return json.loads(self._path(name).read_text()) if self._path(name).exists() else None

    def write(self, name: str, result: Any) -> None:
        self._path(name).write_text(json.dumps(result))

    def _path(self, name: str) -> Path:
        return self.results / f"{name}.json"

    def _start(self, work: Work) -> int:
        if child := os.fork():
            return child
        code = 1
        try:
            self.write(work.name, work.function())
            code = 0
        except (Exception, SystemExit) as error:
            self.write(f"{work.name}.failed", self._describe(error))
        finally:
            os._exit(code)

    def _stop(self, subject: int | str, failure: dict[str, Any]) -> NoReturn:
        self.write("failure", {"subject": subject, **failure})
        os._exit(1)

    def _describe(self, error: BaseException) -> dict[str, Any]:
        if isinstance(error, Unsupported):
            return {"unsupported": str(error), "fix": error.fix}
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(tuple(self.own_folders))]
        output = "".join(traceback.format_list(own) + traceback.format_exception_only(error))
        return {"output": output, **_lacking(error)}


def _lacking(error: BaseException) -> dict[str, str]:
    """Name the module that could not be imported, or the one that lacks a name."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return {"missing_module": error.name}
    if isinstance(error, ImportError) and error.name:
        return {"incomplete_module": error.name}
    if isinstance(error, AttributeError) and isinstance(error.obj, type(sys)):
        return {"incomplete_module": error.obj.__name__}
    return {}


def watch_reads() -> set[Path]:
    """Return a set that grows by every file that this process opens from now on."""
    opened: set[Path] = set()

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int):
            opened.add(Path(os.fsdecode(args[0])).absolute())

    sys.addaudithook(note)
    return opened


def main(script: str, processes: str) -> None:
    """Run a script of this package on the request.json beside it."""
    import tilelang

    request = json.loads(Path(__file__).with_name("request.json").read_text())
    if tilelang.__version__.partition("+")[0] != request["version"]:
        sys.exit(f"the recipe's tilelang.version is {request['version']}, and this is {tilelang.__version__}")
    # TVM catches an exception of its own here. The first one in a process takes a second, which each fork would repeat.
    tilelang.tvm.ffi.Map({}).get("absent")
    os.chdir(request["sources"])
    forks = Forks(Path(request["results"]), int(processes), request["own_folders"])
    importlib.import_module(f".{script}", __package__).main(request, forks)
