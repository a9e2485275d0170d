"""The manifest lies beside a wheel. It holds the hashes, what was measured in the wheel, and how to rebuild it."""

from typing import Annotated, Literal

from msgspec import Struct

from kbuild.model.binaries import LibrarySummary
from kbuild.model.cells import Cell
from kbuild.model.diagnostics import Diagnostic
from kbuild.model.findings import Finding
from kbuild.model.forms import FileName, Sha256, form
from kbuild.model.lock import CellLock
from kbuild.model.recipe import Arch, Recipe

MANIFEST_VERSION = 1
MANIFEST_SUFFIX = ".manifest.json"
TESTS_SUFFIX = ".tests.tar.gz"
SYMBOLS_SUFFIX = ".symbols.tar.gz"
RELEASE_PAGE = "kbuild-release.html"


class Artifact(Struct, frozen=True, kw_only=True):
    file: FileName
    sha256: Sha256
    size: int


class Member(Struct, frozen=True, kw_only=True, gc=False):
    path: str
    sha256: str
    size: int


class Source(Struct, frozen=True, kw_only=True):
    commit: Annotated[str, form(r"[0-9a-f]{40,64}", "a git commit")] | None
    dirty: bool
    digest: Sha256
    subdirectory: str | None = None  # The project's folder within the repository.
    recipe_file: str = "kbuild.toml"  # This path and the next are relative to the project's folder.
    lock_file: str = "kbuild.lock"
    files: dict[str, str] = {}  # The sha256 of each file in the digest.


class Package(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    imports: tuple[str, ...]
    requires: tuple[str, ...]


class PythonFacts(Struct, frozen=True, kw_only=True):
    tag: str
    version: str | None  # None if the wheel is not tied to one version of Python.
    requires: str


class TorchFacts(Struct, frozen=True, kw_only=True):
    version: str  # The torch that it was compiled against.
    cuda: str
    cxx11_abi: bool
    abi: Literal["stable", "classic"]
    requires: str


class GpuFacts(Struct, frozen=True, kw_only=True):
    sass: tuple[Arch, ...]
    ptx: tuple[Arch, ...]


class PlatformFacts(Struct, frozen=True, kw_only=True):
    tag: str
    cpu: str
    glibc: str | None  # The highest version that any binary needs.
    symbol_versions: dict[str, str]


class ToolchainFacts(Struct, frozen=True, kw_only=True):
    tools: dict[str, str]  # The version of each tool, as the build reported it.
    lock: CellLock | None  # None under the host runner.


class RunnerFacts(Struct, frozen=True, kw_only=True):
    name: str
    isolation: Literal["container", "image", "none"]
    image: str | None = None


class Builder(Struct, frozen=True, kw_only=True):
    version: str
    digest: Sha256  # The hash of kbuild's code that can change a wheel.
    libraries: dict[str, str] = {}  # The versions of the libraries that write a wheel's bytes.
    checks: str = ""  # The hash of the code that checked the wheel.


CheckResult = Literal["pass", "waived", "not-applicable"]


class Manifest(Struct, frozen=True, kw_only=True):
    schema_version: int
    min_kbuild_version: str = "0.1.0"  # The oldest kbuild that can read this file.
    kbuild: Builder
    wheel: Artifact
    tests: Artifact | None
    symbols: Artifact | None = None
    source: Source
    package: Package
    cell: Cell
    python: PythonFacts
    torch: TorchFacts | None = None  # None for a project without torch.
    gpu: GpuFacts
    platform: PlatformFacts
    runner: RunnerFacts
    checks: dict[str, CheckResult]
    checked_with_inputs: bool = False  # Whether the checks also read the build's inputs, such as torch's libraries.
    findings: tuple[Finding, ...]
    libraries: tuple[LibrarySummary, ...]
    members: tuple[Member, ...]
    recipe: Recipe
    toolchain: ToolchainFacts
    diagnostics: tuple[Diagnostic, ...] = ()  # The compilers' warnings and notes, with the sandbox's paths.

    @property
    def base_version(self) -> str:
        """The project's version, without the cell's label."""
        return self.wheel.file.split("-")[1][: -len(self.cell.local_version) - 1]


class ManifestHashes(Struct, frozen=True, kw_only=True):
    """The keys that every version of the format keeps. `verify` needs no others."""

    wheel: Artifact
    tests: Artifact | None = None
    symbols: Artifact | None = None
    members: tuple[Member, ...] | None = None
    gpu: GpuFacts | None = None
