"""Gets what a cell is compiled with: a working runner, the locked inputs and the framework's files."""

import contextlib
import functools
import platform
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.errors import CannotCheckError, KbuildError
from kbuild.frameworks.base import Sdk
from kbuild.inputs.base import MountedInput
from kbuild.inputs.rootfs import installed_toolchain, toolchain_id
from kbuild.inputs.sources.trees import cached_source
from kbuild.inputs.toolchain import FIRST_CUDA_IN_WHEELS
from kbuild.model.events import Listener
from kbuild.model.lock import LockedSource, LockedToolchain
from kbuild.model.sandbox import SITES, Mount
from kbuild.model.versions import major
from kbuild.recipe.sources import Sources
from kbuild.runners.base import RootFs, Runner
from kbuild.runners.choose import start_runner
from kbuild.runners.host import THIS_MACHINE, HostCuda, host_cuda
from kbuild.workspace.fingerprint import digest_of, this_kbuild
from kbuild.workspace.job import Job, inputs_of

# These packages hold the programs that compile, and the libraries that those programs load.
_COMPILERS = ("cuda-", "libnv", "gcc", "gxx", "libgcc", "libstdcxx", "binutils", "ld_impl", "sysroot", "gmp", "mpfr")


@dataclass(frozen=True, kw_only=True)
class Tools:
    runner: Runner
    sdk: Sdk
    id: str  # This changes whenever the compilers or the headers do.
    compilers_id: str  # This changes whenever the compilers do, but not with Python, the framework or other headers.
    includes: tuple[str, ...]  # The folders of Python's headers and of build.headers, as the compilers see them.
    mounts: tuple[Mount, ...] = ()  # The locked inputs.
    trees: Mapping[LockedSource, Sources] = field(default_factory=dict)  # The files of each third-party source.
    host_cuda: HostCuda | None = None  # The toolkit, if it is this machine's own.

    @property
    def sites(self) -> dict[str, Path]:
        """The mounted folders of Python packages by their paths in the sandbox, the one that wins first."""
        mounted = {mount.guest: mount.host for mount in self.mounts}
        return {site: mounted[site] for site in SITES if site in mounted}


class ToolchainPool(contextlib.ExitStack):
    """Prepares each toolchain and runner once for all cells, and keeps them from being pruned until it is closed."""

    def __init__(self, notify: Listener) -> None:
        super().__init__()
        self._notify = notify
        self._runners: dict[str, Runner | KbuildError] = {}

    def tools_for(self, job: Job) -> Tools:
        return self.locked_tools(job) if job.hermetic else self._host_tools(job)

    def fetch_inputs(self, job: Job, prefix: Path) -> dict[Path, Mount]:
        """Download the job's mounted inputs. Returns the mount of each one by its folder in the cache."""
        assert job.lock
        mounts = {}
        for needed in inputs_of(job.project, job.cell, job.host):
            if isinstance(needed, MountedInput):
                folder = self.enter_context(needed.fetch(job.lock, prefix, self._notify))
                mounts[folder] = needed.mount(folder)
        return mounts

    def fetch_sources(self, job: Job) -> dict[LockedSource, Sources]:
        assert job.lock
        wanted = (*job.lock.sources, *job.lock.sdists)
        return {locked: self.enter_context(cached_source(locked, self._notify)) for locked in wanted}

    def locked_tools(self, job: Job, *, with_sources: bool = True) -> Tools:
        assert job.lock
        cell = job.cell
        if job.host != platform.machine():
            raise _wrong_machine(job)
        if job.is_cross and job.recipe.build.image:
            message = f"the compilers of build.image cannot be used to cross-compile for {cell.cpu}"
            raise CannotCheckError(message, fix=f"build that cell on an {cell.cpu} machine, or remove build.image")
        image = job.recipe.build.image
        runner = self._runner(job.runner.name, job.lock.toolchain, image)
        fetched = self.fetch_inputs(job, runner.prefix())
        mounts = tuple(fetched.values())
        sdk = job.framework.locked_sdk(cell, job.lock, mounts)
        includes = [f"{job.library_prefix}/include"]
        if cell.python:
            includes.append(f"{job.library_prefix}/include/python{cell.python}")
        trees = self.fetch_sources(job) if with_sources else {}
        inputs = [*(folder.name for folder in fetched), *(f"{key.at or key.name}={key.sha256}" for key in trees)]
        return Tools(
            runner=runner,
            sdk=sdk,
            id=" ".join([runner.rootfs.toolchain_id, *inputs, str(image)]),
            compilers_id=_compilers_id(job),
            includes=tuple(includes),
            mounts=mounts,
            trees=trees,
        )

    def _host_tools(self, job: Job) -> Tools:
        python = job.runner.python
        assert python
        runner = start_runner(job.runner.name, THIS_MACHINE, self._notify)
        cuda = host_cuda()
        sdk = job.framework.host_sdk(job.cell, python)
        compilers = [Path(path).resolve() for path in (cuda.nvcc, shutil.which("c++")) if path]
        includes = (python.include,) if job.cell.python else ()
        identity = f"{compilers} {cuda.version} {python.executable} {sdk.identity}"
        return Tools(runner=runner, sdk=sdk, id=identity, compilers_id=identity, includes=includes, host_cuda=cuda)

    def _runner(self, name: str, locked: LockedToolchain, image: str | None) -> Runner:
        key = toolchain_id(locked)
        if key not in self._runners:
            install = functools.cache(lambda: self.enter_context(installed_toolchain(locked, self._notify)))
            try:
                self._runners[key] = start_runner(name, RootFs(key, install, image), self._notify)
            except KbuildError as error:  # It is kept, so that the runner is not tried again for each cell.
                self._runners[key] = error
        runner = self._runners[key]
        if isinstance(runner, KbuildError):
            raise runner
        return runner


def _compilers_id(job: Job) -> str:
    assert job.lock
    toolchain = job.lock.toolchain
    packages = sorted(package.sha256 for package in toolchain.packages if package.name.startswith(_COMPILERS))
    return digest_of(this_kbuild().digest, packages, toolchain.cuda_wheels, job.cell.cpu, job.recipe.build.image)


def _wrong_machine(job: Job) -> CannotCheckError:
    cell = job.cell
    fix = f"build that cell on an {job.host} machine"
    if cell.cpu == "aarch64" and platform.machine() == "x86_64":
        if major(cell.cuda) < FIRST_CUDA_IN_WHEELS:
            fix += f". Cross-compiling needs CUDA {FIRST_CUDA_IN_WHEELS}.0 or later, and the cell has {cell.cuda}"
        else:
            fix += ", or add a cross compiler to the lock with `kbuild lock --cpu aarch64`"
    return CannotCheckError(f"this {platform.machine()} machine cannot run the compilers for {cell.cpu}", fix=fix)
