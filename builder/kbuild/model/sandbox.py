"""The description of a sandbox. Its paths are fixed, because nvcc hashes a source's path into the binary."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

PREFIX = "/opt/kbuild"
BASELINE = "/opt/kbuild-baseline"
TOOLCHAIN_MARK = "/etc/kbuild-toolchain"
WORK = "/kbuild"
SOURCES, BUILD, TOOLS, TORCH, OBJECTS = (f"{WORK}/{name}" for name in ("src", "build", "tools", "torch", "objects"))
# Python packages: the build's own requirements, and below them torch with its dependencies.
SITES = (f"{WORK}/requires", f"{WORK}/site")
CUDA_HOME = f"{TOOLS}/cuda"
TEMP = "/tmp"
MOUNT_POINTS = (SOURCES, BUILD, TOOLS, TORCH, OBJECTS, *SITES, TEMP)


class Toolchain(Struct, frozen=True):
    root: Path  # A whole root file system.
    id: str


class Mount(Struct, frozen=True):
    host: Path
    guest: str
    writable: bool = False


class Sandbox(Struct, frozen=True, kw_only=True):
    mounts: tuple[Mount, ...] = ()
    env: dict[str, str] = {}
    cwd: str = "/"
    path: tuple[str, ...] = ()  # Folders that come first on PATH.

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """On top of the runner's own."""
        merged = {**inherited, **self.env}
        return merged | {"PATH": ":".join([*self.path, merged.get("PATH", "/usr/bin:/bin")])}
