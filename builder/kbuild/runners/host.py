"""No sandbox: this machine's own compilers. Its wheels are always tagged linux_*."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from kbuild.errors import CannotCheckError
from kbuild.model.events import Listener
from kbuild.model.sandbox import Mount, Sandbox
from kbuild.runners.base import Runner
from kbuild.system.process import Command, run


class Host(Runner):
    name = "host"
    isolation = "none"
    fix = "install the CUDA toolkit, a C++ compiler, CMake and Ninja, or use --runner auto, which needs none"

    def __init__(self) -> None:
        homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
        candidates = [os.environ.get("CUDACXX"), *(f"{home}/bin/nvcc" for home in homes if home), "nvcc"]
        self.nvcc = next(filter(None, map(shutil.which, [*filter(None, candidates), "/usr/local/cuda/bin/nvcc"])), None)

    def start(self, notify: Listener) -> str | None:
        missing = [name for name in ("bash", "cc", "cmake", "ninja", "strip") if not shutil.which(name)]
        missing += [] if self.nvcc else ["nvcc"]
        return f"not found: {', '.join(missing)}" if missing else None

    def cuda_version(self) -> str:
        result = run(Command([self.nvcc or "nvcc", "--version"]))
        if not (match := re.search(r"release (\d+\.\d+)", result.stdout)):
            raise CannotCheckError("this machine has no working nvcc", fix=self.fix, output=result.tail())
        return match[1]

    def cuda_home(self) -> Path:
        """nvcc is asked, because what is on PATH may be a script that calls it."""
        nvcc = self.nvcc or "nvcc"
        result = run(Command([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]))
        told = re.search(r"^#\$ _HERE_=(.+)$", result.stdout + result.stderr, re.M)
        return (Path(told[1], "nvcc") if told else Path(nvcc)).resolve().parents[1]

    def path(self, mount: Mount) -> str:
        return str(mount.host)

    def tool(self, name: str) -> str:
        return name

    def command(self, sandbox: Sandbox, argv: Sequence[str], *, interactive: bool = False) -> Command:
        env = sandbox.variables({**os.environ, "CUDACXX": self.nvcc or "nvcc"})
        return Command(self.tethered(argv, interactive), env, Path(sandbox.cwd))
