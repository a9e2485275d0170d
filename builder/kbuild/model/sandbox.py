"""The description of a sandbox. Its paths are fixed, because nvcc hashes a source's path into the binary."""

from pathlib import Path

from msgspec import Struct

PREFIX = "/opt/kbuild"
BASELINE = "/opt/kbuild-baseline"
TOOLCHAIN_MARK = "/etc/kbuild-toolchain"
WORK = "/kbuild"
SOURCES, BUILD, TOOLS, TORCH, OBJECTS = (f"{WORK}/{name}" for name in ("src", "build", "tools", "torch", "objects"))
TEMP = "/tmp"
MOUNT_POINTS = (SOURCES, BUILD, TOOLS, TORCH, OBJECTS, TEMP)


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
