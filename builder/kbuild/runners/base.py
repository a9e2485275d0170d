"""What every runner offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

from kbuild import shipped
from kbuild.model.events import Listener
from kbuild.model.sandbox import PREFIX, Mount, Sandbox
from kbuild.system.process import Command, run


class Runner(ABC):
    name: str
    fix: str  # What to do when it does not work.
    isolation: ClassVar[Literal["container", "image", "none"]] = "container"

    @abstractmethod
    def command(self, sandbox: Sandbox, argv: Sequence[str], *, interactive: bool = False) -> Command:
        """The command on this machine that runs `argv` in the sandbox."""

    def start(self, notify: Listener) -> str | None:
        """Get ready, and run something for real. Returns why that failed."""
        result = run(self.command(Sandbox(), [self.tool("true")]), timeout=120)
        return None if result.ok else result.tail(3) or "it did not finish"

    def workspace(self, wanted: Path) -> Path:
        """Where a cell's folder must be."""
        return wanted

    def provide(self, sandbox: Sandbox) -> None:  # noqa: B027
        """Put the sandbox's folders in place, for a runner that cannot mount them."""

    def path(self, mount: Mount) -> str:
        """A folder as commands see it."""
        return mount.guest

    def tool(self, name: str) -> str:
        """A tool that kbuild itself calls, from the lock even where an image has its own."""
        return f"{PREFIX}/bin/{name}"

    def tethered(self, argv: Sequence[str], interactive: bool) -> list[str]:
        """`argv`, made to die with kbuild."""
        script = (shipped.FOLDER / "tether.sh").read_text()
        return list(argv) if interactive else [self.tool("bash"), "-c", script, "kbuild", *argv]


LOCKED_PATH = f"{PREFIX}/bin:/usr/bin"
