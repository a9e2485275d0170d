"""The toolchain as an input: chooses the packages that make up a sandbox's root file system."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kbuild.errors import UsageError
from kbuild.inputs.base import Input, NoSolutionError
from kbuild.inputs.pylock import Index
from kbuild.model.events import Listener, Progress
from kbuild.model.lock import SUBDIRS, CondaPackage, LockedToolchain, PythonPackage
from kbuild.model.versions import major, nearest, numbers, padded

if TYPE_CHECKING:
    from kbuild.inputs.conda import Channel

_TOOLS = "cmake>=4.1 ninja>=1.12 bash coreutils findutils grep sed bubblewrap"
# setup.py files take these programs for granted. patchelf edits the search paths of libraries.
_SCRIPTING = "git make patch patchelf which gawk tar gzip"
_NVCC = "cuda-nvcc-impl"
_CUDA = f"cuda-nvcc-tools {_NVCC} cuda-cudart-dev cuda-cudart-static"
# conda-forge lacks these for some versions. kbuild can make the driver's stub itself, and no build needs cuobjdump.
_OPTIONAL_CUDA = ("cuda-driver-dev", "cuda-cuobjdump")
# ATen's CUDA headers include these. The libraries behind them take 600 MB and are left out, since torch has its own.
_ATEN_HEADERS = ("libcublas-dev", "libcusparse-dev", "libcusolver-dev")
# Each GCC refuses some code that the one before it accepted, so a later one is used only where this one cannot be.
_PREFERRED_GCC = 13
# Before this version, NVIDIA's Python packages have neither nvcc nor the static runtime.
FIRST_CUDA_IN_WHEELS = 13


@dataclass(frozen=True, kw_only=True)
class CondaToolchain(Input[LockedToolchain]):
    section = "toolchains"
    field = "toolchain"

    cuda: str
    cpu: str
    host: str  # The CPU that the compilers run on.
    python: str | None
    test_python: str  # A cross toolchain has this Python to run tests in, if the build itself needs none.
    headers: tuple[str, ...]

    def matches(self, entry: LockedToolchain) -> bool:
        wanted = (self.cuda, self.cpu, self.host, self.python, self.headers)
        return (entry.cuda, entry.cpu, entry.runs_on, entry.python, entry.headers) == wanted

    def resolve(self, pinned: Mapping[str, Any], notify: Listener) -> LockedToolchain:
        from kbuild.inputs.conda import Channel

        is_cross = self.host != self.cpu
        task = f"CUDA {self.cuda} for {self.cpu}" + (f" on {self.host}" if is_cross else "")
        notify(Progress(task, "solving"))
        channel = Channel()
        specs = [f"sysroot_{SUBDIRS[self.cpu]}=2.28", *_TOOLS.split()]
        specs += [f"qemu-execve-{self.cpu}", f"sysroot_{SUBDIRS[self.host]}=2.28"] if is_cross else self.headers
        if self.python:
            specs += [f"python={self.python}", *_SCRIPTING.split()]
        cuda_specs, wheels = self._cuda(channel)
        self._require_packages(channel, specs, self.host)
        packages = self._solve_with_gcc(channel, specs + cuda_specs)
        if self.python:
            lacking = set(_ATEN_HEADERS) - {package.name for package in packages}
            packages += [package for package in self._aten_headers(channel) if package.name in lacking]
        notify(Progress(task, f"locked {len(packages)} packages", finished=True))
        return LockedToolchain(
            cuda=self.cuda,
            cpu=self.cpu,
            host=self.host if is_cross else None,
            python=self.python,
            headers=self.headers,
            packages=tuple(packages),
            cuda_wheels=wheels,
            baseline=(),
            target_packages=self._target_packages(channel) if is_cross else (),
            target_wheels=self._wheels(self.cpu, "cudart,culibos") if is_cross else (),
        )

    @property
    def _cuda_or_earlier(self) -> str:
        """conda-forge may lack a version that NVIDIA's Python packages have. Its libraries from before then serve."""
        first, second = numbers(self.cuda)
        return f"cuda-version>={first},<{first}.{second + 1}"

    def _aten_headers(self, channel: "Channel") -> list[CondaPackage]:
        """Only the headers of these are used, so those of a later minor version serve if there are no earlier ones."""
        first, second = numbers(self.cuda)
        for limit in range(second + 1, 10):
            with contextlib.suppress(NoSolutionError):
                return channel.solve([f"cuda-version>={first},<{first}.{limit}", *_ATEN_HEADERS], self.host)
        return channel.solve([f"cuda-version={first}", *_ATEN_HEADERS], self.host)

    def _cuda(self, channel: "Channel") -> tuple[list[str], tuple[PythonPackage, ...]]:
        """Return the conda packages that nvcc comes in, or else the Python packages."""
        optional = [name for name in _OPTIONAL_CUDA if self.cuda in channel.versions(name, self.host)]
        specs = [f"cuda-version={self.cuda}", *_CUDA.split(), *optional]
        try:
            channel.solve(specs, self.host)  # A version's packages reach the channel one by one.
        except NoSolutionError:
            others = [version for version in channel.versions(_NVCC, self.host) if version != self.cuda]
            wheels = self._wheels(self.host, "nvcc,nvvm,crt,cccl,cudart,culibos", others)
            return ([self._cuda_or_earlier] if self.headers else []), wheels
        return specs, ()

    def _wheels(self, cpu: str, parts: str, in_conda: Sequence[str] = ()) -> tuple[PythonPackage, ...]:
        index = Index(cpu, self.cuda)
        if major(self.cuda) >= FIRST_CUDA_IN_WHEELS:
            packages = index.resolve(f"cuda-toolkit[{parts}]=={self.cuda}.*")
            if any(package.name == "nvidia-cuda-runtime" for package in packages):
                return tuple(package for package in packages if package.name != "cuda-toolkit")
        in_wheels = [padded(version, 2) for version in index.neighbours("nvidia-cuda-nvcc", self.cuda)]
        known = [*in_conda, *(f"{first}.{second}" for first, second in in_wheels if first >= FIRST_CUDA_IN_WHEELS)]
        others = nearest(self.cuda, known)
        fix = f"use CUDA {others}" if others else "check that the conda mirror and the Python index are complete"
        raise UsageError(f"neither conda-forge nor the Python index has CUDA {self.cuda} for {cpu}", fix=fix)

    def _solve_with_gcc(self, channel: "Channel", specs: list[str]) -> list[CondaPackage]:
        """nvcc's packages say which versions of GCC it accepts, so the solver refuses the others."""
        compiler = f"gxx_impl_{SUBDIRS[self.cpu]}"
        self._require_packages(channel, [compiler], self.host)
        for version in _by_preference(map(major, channel.versions(compiler, self.host))):
            # nvcc's limit names only the native GCC, which a cross toolchain needs too, for kbuild's own C program.
            native = [f"gcc_impl_{SUBDIRS[self.host]}={version}"] if self.host != self.cpu else []
            try:
                return channel.solve([*specs, f"{compiler}={version}", *native], self.host)
            except NoSolutionError:
                continue
        raise self._conflict(channel, specs, compiler)

    def _conflict(self, channel: "Channel", specs: list[str], compiler: str) -> UsageError:
        cuda = [spec for spec in specs if spec.startswith("cuda-") and spec not in self.headers]
        for spec in (*self.headers, compiler):
            try:
                channel.solve([*cuda, spec], self.host)
            except NoSolutionError as error:
                message = f"conda-forge has no {spec} that goes with CUDA {self.cuda}"
                cudas = ", ".join(channel.cudas_with([spec], self.host))
                fix = f"use one of CUDA {cudas}" if cudas else f"check the name and the version of {spec}"
                return UsageError(message, fix=fix, output=error.output)
        channel.solve([*specs, compiler], self.host)  # No two things conflict, so the solver's own words must do.
        return UsageError(f"conda-forge has no native and cross GCC of one version for CUDA {self.cuda}")

    def _target_packages(self, channel: "Channel") -> tuple[CondaPackage, ...]:
        specs = [f"python={self.python or self.test_python}", "libstdcxx", "libgomp", *self.headers]
        self._require_packages(channel, specs, self.cpu)
        return tuple(channel.solve([*specs, self._cuda_or_earlier] if self.headers else specs, self.cpu))

    def _require_packages(self, channel: "Channel", specs: Sequence[str], cpu: str) -> None:
        """Name what the channel lacks, which the solver would bury in a long report."""
        names = [match[0] for spec in specs if (match := re.match(r"[\w.-]+(?![\w.-]*(::|/))", spec))]
        if absent := [name for name in names if not channel.versions(name, cpu)]:
            fix = "check build.headers" if set(absent) & set(self.headers) else "use a complete mirror of conda-forge"
            raise UsageError(f"conda-forge has no {', '.join(absent)} for {SUBDIRS[cpu]}", fix=fix)
        for python in (spec.removeprefix("python=") for spec in specs if spec.startswith("python=")):
            if python not in (pythons := channel.versions("python", cpu)):
                message = f"conda-forge has no Python {python} for {SUBDIRS[cpu]}"
                raise UsageError(message, fix=f"use Python {nearest(python, pythons)}")


def _by_preference(versions: Iterable[int]) -> list[int]:
    return sorted(set(versions), key=lambda version: (version < _PREFERRED_GCC, abs(version - _PREFERRED_GCC)))
