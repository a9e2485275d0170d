"""bubblewrap, from the lock: no daemon and no root."""

import shutil
from collections.abc import Sequence

from kbuild.model.events import Listener
from kbuild.model.sandbox import PREFIX, Sandbox, Toolchain
from kbuild.runners.base import LOCKED_PATH, Runner
from kbuild.system.process import Command


class Bwrap(Runner):
    name = "bwrap"
    fix = (
        "allow unprivileged user namespaces. On Ubuntu 24.04, install bubblewrap with its AppArmor profile,"
        " or set kernel.apparmor_restrict_unprivileged_userns=0"
    )

    def __init__(self, toolchain: Toolchain) -> None:
        self._root = toolchain.root
        self._program = f"{toolchain.root}{PREFIX}/bin/bwrap"

    def start(self, notify: Listener) -> str | None:
        problem = super().start(notify)
        # AppArmor may grant namespaces to the distribution's copy alone.
        if problem and (program := shutil.which("bwrap")):
            self._program = program
            return super().start(notify) and problem
        return problem

    def command(self, sandbox: Sandbox, argv: Sequence[str], *, interactive: bool = False) -> Command:
        options = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "kbuild"]
        options += ["--ro-bind", str(self._root), "/", "--proc", "/proc", "--dev", "/dev"]
        for mount in sandbox.mounts:
            options += ["--bind" if mount.writable else "--ro-bind", str(mount.host), mount.guest]
        for name, value in sandbox.variables({"PATH": LOCKED_PATH}).items():
            options += ["--setenv", name, value]
        # bwrap is the sandbox's first process, where /proc shows its environment: so it is given none.
        return Command([self._program, *options, "--chdir", sandbox.cwd, "--", *self.tethered(argv, interactive)], {})
