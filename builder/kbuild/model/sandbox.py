"""Describes a sandbox. Its paths are fixed, because nvcc hashes a source's path into the binary."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

PREFIX = "/opt/kbuild"
TARGET = "/opt/kbuild-target"  # In a cross toolchain, this holds the packages of the CPU that it compiles for.
BASELINE = "/opt/kbuild-baseline"
TOOLCHAIN_MARK = "/etc/kbuild-toolchain"
WORK = "/kbuild"
SOURCES = f"{WORK}/src"
BUILD = f"{WORK}/build"
TOOLS = f"{WORK}/tools"
OBJECTS = f"{WORK}/objects"
TORCH = f"{WORK}/torch"  # torch's headers, for a build that runs no Python.
CUDA_LIBRARIES = f"{WORK}/cuda-libraries"  # The CUDA libraries that the wheel will be run with.
REQUIREMENTS_SITE = f"{WORK}/requires"
FRAMEWORK_SITE = f"{WORK}/site"  # The framework and its dependencies, for a build that runs Python.
SITES = (REQUIREMENTS_SITE, FRAMEWORK_SITE)  # If both hold a package, the first one wins.
CUDA_HOME = f"{TOOLS}/cuda"
PASSWD = f"{TOOLS}/passwd"  # /etc/passwd leads here, because the id of the user is not known before the build.
TEMP = "/tmp"
# A wheel may not depend on where it was built, so its line tables name sources from the folder in which a tool runs.
FROM_THE_CURRENT_FOLDER = "/proc/self/cwd"
MOUNT_POINTS = (SOURCES, BUILD, TOOLS, TORCH, CUDA_LIBRARIES, OBJECTS, *SITES, TEMP)

# The folder of the CUDA toolkit that holds the headers and libraries for each CPU.
CUDA_TARGETS = {"x86_64": "targets/x86_64-linux", "aarch64": "targets/sbsa-linux"}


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
        """The sandbox's variables, added to those that the runner supplies."""
        merged = {**inherited, **self.env}
        return merged | {"PATH": ":".join([*self.path, merged.get("PATH", "/usr/bin:/bin")])}
