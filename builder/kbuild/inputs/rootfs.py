"""Installs a locked toolchain, and arranges it as the root file system of a sandbox."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbuild.errors import FailedError
from kbuild.inputs.baseline import link_against_baseline, replace_file
from kbuild.inputs.cmake_hooks import add_hooks
from kbuild.inputs.pylock import Index
from kbuild.inputs.sites import unpack_wheels
from kbuild.model import sandbox as paths
from kbuild.model.events import Listener, Progress
from kbuild.model.lock import LockedToolchain, PythonPackage
from kbuild.model.sandbox import CUDA_TARGETS, PREFIX, TARGET, Toolchain
from kbuild.shipped import FOLDER
from kbuild.system import cache
from kbuild.system.files import remove_tree
from kbuild.system.process import Command, run

_LAYOUT = 6  # Raise this when the arrangement changes, so that the toolchains in users' caches are made again.
_RUNTIMES = ("libstdc++", "libgcc_s", "libgomp", "libcudart")
_NOT_IMPORTED = r"/python3\.\d+/(test|idlelib|lib2to3|tkinter|turtledemo|site-packages)/"
_ROOT_FOLDERS = ("usr/bin", "usr/lib64", "usr/local", "etc", "dev", "proc", "sys", "run", "var/tmp")


def toolchain_id(locked: LockedToolchain) -> str:
    return f"cuda{locked.cuda}-{locked.digest[:24]}-{_LAYOUT}"


def triple_of(cpu: str) -> str:
    return f"{cpu}-conda-linux-gnu"


@contextlib.contextmanager
def installed_toolchain(locked: LockedToolchain, notify: Listener) -> Iterator[Toolchain]:
    name = toolchain_id(locked)
    task = f"CUDA {locked.cuda} toolchain"

    def install(root: Path) -> None:
        from kbuild.inputs.conda import Channel

        channel = Channel()
        notify(Progress(task, "installing"))
        for packages, prefix in ((locked.packages, PREFIX), (locked.target_packages, TARGET)):
            if packages:
                channel.install(packages, root / prefix[1:], prefix, task, notify)
                # These records hold the mirror's URL, credentials included.
                remove_tree(root / prefix[1:] / "conda-meta")
        if locked.cuda_wheels:
            _add_cuda(root / PREFIX[1:], locked.cuda_wheels, Index(locked.runs_on, locked.cuda), has_nvcc=True)
        if locked.host:
            _add_cuda(root / PREFIX[1:], locked.target_wheels, Index(locked.cpu, locked.cuda), has_nvcc=False)
            _arrange_for_cross(root, locked.host, locked.cpu)
        _arrange(root, locked)
        _compile_standard_library(root)
        (root / paths.TOOLCHAIN_MARK[1:]).write_text(name)
        notify(Progress(task, "installed", finished=True))

    with cache.filled("toolchains", name, install, notify) as root:
        yield Toolchain(root, name)


def _arrange(root: Path, locked: LockedToolchain) -> None:
    """Add the folders and links that turn a conda prefix into a root file system."""
    prefix = root / PREFIX[1:]
    triple = triple_of(locked.cpu)
    for folder in (*_ROOT_FOLDERS, *paths.MOUNT_POINTS):
        (root / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for folder in ("tmp", "var/tmp", paths.WORK[1:]):
        (root / folder).chmod(0o1777)
    # The sysroot's glibc is also the system's, so that programs which run during configuration see 2.28 too.
    for link in ("lib", "lib64", "usr/lib"):
        (root / link).symlink_to(f"{'../' * link.count('/')}{PREFIX[1:]}/{triple_of(locked.runs_on)}/sysroot/lib64")
    # Those programs have no search path and need the compilers' runtimes, so put them where the loader looks.
    for name in _RUNTIMES:
        for library in prefix.glob(f"lib/{name}.so.*"):
            (root / "usr/lib64" / library.name).symlink_to(f"../..{PREFIX}/lib/{library.name}")
    (root / "bin").symlink_to("usr/bin")
    (root / "usr/local/cuda").symlink_to(f"../..{paths.CUDA_HOME}")  # Many projects hard-code this path.
    for link, target in (("sh", "bash"), ("bash", "bash"), ("env", "env")):
        (root / "usr/bin" / link).symlink_to(f"../..{PREFIX}/bin/{target}")
    # `cc`, `strip` and the like are those for the wheel's CPU, so a cross build needs no other names for them.
    for tool in list(prefix.glob(f"bin/{triple}-*")):
        with contextlib.suppress(FileExistsError):
            tool.with_name(tool.name.removeprefix(f"{triple}-")).symlink_to(tool.name)
    (root / "etc/passwd").symlink_to(f"..{paths.PASSWD}")
    for modules in prefix.glob("share/cmake-*/Modules"):
        add_hooks(modules)
    link_against_baseline(root, triple, locked.cpu)
    if not (prefix / CUDA_TARGETS[locked.cpu] / "lib/stubs/libcuda.so").exists():
        _make_driver_stub(prefix, prefix / CUDA_TARGETS[locked.cpu], triple)


def _compile_standard_library(root: Path) -> None:
    """The sandbox is read-only, so each Python there, and with it each compiler wrapper, would compile this again."""
    prefix = root / PREFIX[1:]
    for library in prefix.glob("lib/python3.??/os.py"):
        # An image resets the files' times, and has them at another path than this folder's.
        options = ["--invalidation-mode=unchecked-hash", f"-s{root}", "-p/", "-j0", "-fq", "-x", _NOT_IMPORTED]
        python = prefix / "bin" / library.parent.name
        run(Command([python, "-BS", "-m", "compileall", *options, library.parent], {"PYTHONHASHSEED": "0"}, root))


def _add_cuda(prefix: Path, packages: Sequence[PythonPackage], index: Index, *, has_nvcc: bool) -> None:
    """Install NVIDIA's Python packages where conda-forge's would have put the same files."""
    target = prefix / CUDA_TARGETS[index.cpu]
    with tempfile.TemporaryDirectory(dir=prefix) as download:
        unpack_wheels(packages, index, Path(download))
        (unpacked,) = Path(download).glob("nvidia/cu[0-9]*")
        homes = {"include": target / "include", "lib": target / "lib", "bin": prefix / "bin", "nvvm": prefix / "nvvm"}
        for name, home in homes.items():
            if (unpacked / name).is_dir():
                shutil.copytree(unpacked / name, home, copy_function=os.replace, dirs_exist_ok=True)
    (runtime,) = target.glob("lib/libcudart.so.??")
    links = {
        "lib/libcudart.so": runtime.name,
        "nvvm": "../../nvvm",
        "bin/nvcc": "../../../bin/nvcc",
    }
    for name, destination in links.items():
        (target / name).parent.mkdir(exist_ok=True)
        remove_tree(target / name)
        (target / name).symlink_to(destination)
    if has_nvcc:
        profile = prefix / "bin/nvcc.profile"
        replace_file(profile, re.sub(r"(?m)^(TOP\s*=.*)$", r"\1/$(_TARGET_DIR_)", profile.read_text()))
        remove_tree(prefix / "lib" / runtime.name)
        (prefix / "lib" / runtime.name).symlink_to(f"../{CUDA_TARGETS[index.cpu]}/lib/{runtime.name}")


def _make_driver_stub(prefix: Path, target: Path, triple: str) -> None:
    """Projects link against a stub of the driver, which NVIDIA's Python packages and some of conda's lack."""
    text = "".join(path.read_text(errors="replace") for path in sorted(target.glob("include/cuda*.h")))
    names = set(re.findall(r"\bCUDAAPI\s+(cu[A-Z]\w+)", text))
    # Macros rename functions, and add a suffix to those that use the calling thread's own default stream.
    names.update(re.findall(r"(?m)^\s*#define\s+cu[A-Z]\w+\s+(?:\w+\()?(cu[A-Z]\w+)", text))
    names.update(f"{name}_{kind.lower()}" for kind, name in re.findall(r"__CUDA_API_(PTDS|PTSZ)\((cu\w+)\)", text))
    source = "".join(f".globl {name}\n.type {name}, %function\n{name}: ret\n" for name in sorted(names))
    stubs = target / "lib/stubs"
    stubs.mkdir(exist_ok=True)
    (stubs / "cuda.s").write_text(source)
    assemble = [f"{prefix}/bin/{triple}-as", "--noexecstack", "cuda.s", "-o", "cuda.o"]
    link = [f"{prefix}/bin/{triple}-ld", "-shared", "-soname", "libcuda.so.1", "cuda.o", "-o", "libcuda.so"]
    for argv in (assemble, link):
        result = run(Command(argv, {}, stubs))
        if not result.ok:
            raise FailedError("the toolchain's assembler or linker does not run here", output=result.tail())
    for name in ("cuda.s", "cuda.o"):
        (stubs / name).unlink()


def _arrange_for_cross(root: Path, host: str, cpu: str) -> None:
    prefix = root / PREFIX[1:]
    # CUDA's headers are the same for both CPUs, and only the host's packages have them all.
    include = prefix / CUDA_TARGETS[cpu] / "include"
    remove_tree(include)
    include.symlink_to(f"../../{CUDA_TARGETS[host]}/include")
    # The emulator's root is the sysroot, so programs that run in it look for the compilers' runtimes there.
    for name in _RUNTIMES:
        for library in (root / TARGET[1:]).glob(f"lib/{name}.so.?"):
            link = prefix / triple_of(cpu) / "sysroot/lib64" / library.name
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(library, link.parent))
    for source, name in {"emulate.sh": "emulate", "cross.cmake": "cross.cmake"}.items():
        (prefix / "bin" / name).write_text((FOLDER / "cross" / source).read_text().replace("@CPU@", cpu))
    (prefix / "bin/emulate").chmod(0o755)
    # A script takes the place of the target's Python, so that any program can start it as if it were native.
    (python,) = (path for path in (root / TARGET[1:]).glob("bin/python3.??") if not path.is_symlink())
    python.rename(f"{python}.emulated")
    shutil.copy(FOLDER / "cross/python.sh", python)
    python.chmod(0o755)
