"""For CI jobs that can start no container: kbuild already runs in the lock's image, and builds right there.

Tools, paths and environment are the sandbox's, so the bytes are too. The network is not cut off.
"""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from kbuild.model.sandbox import TEMP, TOOLCHAIN_MARK, WORK, Sandbox
from kbuild.runners.base import LOCKED_PATH, Runner
from kbuild.system.files import remove_tree
from kbuild.system.process import Command


def surrounding_toolchain() -> str | None:
    """The toolchain whose image this process runs in."""
    with contextlib.suppress(OSError):
        return Path(TOOLCHAIN_MARK).read_text()
    return None


class InPlace(Runner):
    name = "inplace"
    isolation = "image"
    fix = "run the job in the image of this very lock: `kbuild image --ci` makes it"

    def workspace(self, wanted: Path) -> Path:
        return Path(WORK)

    def provide(self, sandbox: Sandbox) -> None:
        for mount in sandbox.mounts:
            guest, origin = Path(mount.guest), Path(f"{mount.guest}.origin")
            if (
                mount.host == guest
                or mount.guest == TEMP
                or (origin.exists() and origin.read_text() == str(mount.host))
            ):
                continue
            origin.unlink(missing_ok=True)
            remove_tree(guest)
            if mount.writable:
                guest.symlink_to(mount.host)
            else:  # Compilers resolve links, and would write the cache's path into the binary.
                shutil.copytree(mount.host, guest, copy_function=_link_or_copy)
            origin.write_text(str(mount.host))

    def command(self, sandbox: Sandbox, argv: Sequence[str], *, interactive: bool = False) -> Command:
        return Command(self.tethered(argv, interactive), sandbox.variables({"PATH": LOCKED_PATH}), Path(sandbox.cwd))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
