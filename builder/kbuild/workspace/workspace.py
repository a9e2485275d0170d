"""A cell's own folder, and the sandbox around it."""

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from msgspec import structs

from kbuild import shipped
from kbuild.errors import DISK_FULL
from kbuild.inputs.cmake_hooks import HOOKS
from kbuild.model import sandbox as paths
from kbuild.model.cells import UNKNOWN, import_name
from kbuild.model.events import Listener, Notice, Progress
from kbuild.model.sandbox import Mount, Sandbox
from kbuild.recipe.project import Project
from kbuild.recipe.sources import Sources, mirror
from kbuild.store.shared import SharedCache
from kbuild.system import cache
from kbuild.system.files import locked, remove_tree
from kbuild.system.process import Finished, run
from kbuild.wheel.writer import EPOCH
from kbuild.workspace.budget import Budget
from kbuild.workspace.fingerprint import digest_of
from kbuild.workspace.helpers import compiled_helpers
from kbuild.workspace.job import Job
from kbuild.workspace.steps.remote import Workers
from kbuild.workspace.steps.trace import Trace, read_trace, tracing_variables
from kbuild.workspace.third_party import provide_named_sources, with_placed_sources
from kbuild.workspace.tools import Tools

STATE = ".kbuild"
CONFIGURED = "configured"  # This file of a cell's folder describes how its build folder was configured.
_TRACE = "trace"
_USER = "kbuild"
_ROOM_TO_COMPILE = 128 << 20


@dataclass(frozen=True, kw_only=True)
class Session:
    """What all the workspaces of one command share."""

    budget: Budget
    notify: Listener
    use_cache: bool = True
    keep_symbols: bool = False
    splits_compiles: bool = True  # If not, each command goes to its compiler as it is.
    source_root: str = paths.FROM_THE_CURRENT_FOLDER  # Debuggers and profilers look for the sources there.
    cancel: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True, kw_only=True)
class Workspace:
    job: Job
    tools: Tools
    session: Session
    sources: Sources  # The job's own, with the third-party sources that go among them.
    folder: Path  # Its folders src, tools, build and tmp are mounted. Only kbuild touches the rest.
    object_cache: Path  # All the project's cells share this folder of the cache.
    sandbox: Sandbox
    log: TextIO
    shared: SharedCache | None = None
    workers: Workers | None = None  # The cluster that runs the slow steps of its compiles.
    log_started: threading.Event = field(default_factory=threading.Event)

    @property
    def build_folder(self) -> Path:
        return self.folder / "build"

    def path(self, guest: str) -> str:
        """The path at which the compilers see one of the sandbox's folders, such as `paths.BUILD`."""
        return self.tools.runner.path(next(mount for mount in self.sandbox.mounts if mount.guest == guest))

    @property
    def project_path(self) -> str:
        """The path at which the compilers see the project's folder, which may lie below the top of the sources."""
        return f"{self.path(paths.SOURCES)}/{self.job.project.prefix}".removesuffix("/")

    def with_env(self, variables: Mapping[str, str], path: Sequence[str] = ()) -> "Workspace":
        env = {**self.sandbox.env, **variables}
        sandbox = structs.replace(self.sandbox, env=env, path=(*path, *self.sandbox.path))
        return dataclasses.replace(self, sandbox=sandbox)

    def progress(self, status: str, done: int = 0, total: int | None = None) -> None:
        self.session.notify(Progress(self.job.cell.id, status, done, total))

    def warn(self, text: str) -> None:
        self.session.notify(Notice(f"{self.job.cell.id}: {text}", warning=True))

    def run(self, argv: Sequence[str], on_line: Callable[[str], None] = lambda _: None) -> Finished:
        def log_line(line: str) -> None:
            self.log.write(line + "\n")
            on_line(line)

        if not self.log_started.is_set():  # A workspace that runs nothing leaves the previous log in place.
            self.log_started.set()
            self.log.truncate(0)
        self.log.write(f"$ {shlex.join(argv)}\n")
        return run(self.tools.runner.command(self.sandbox, argv), on_line=log_line, cancel=self.session.cancel)

    def run_traced(self, argv: Sequence[str]) -> tuple[Finished, Trace | None]:
        """Also return what the command read, if that could be seen."""
        env = self.sandbox.variables({} if self.job.hermetic else os.environ)
        variables = tracing_variables(env, f"{self.path(paths.BUILD)}/{_TRACE}", self.path(paths.TOOLS))
        result = self.with_env(variables).run(argv)
        log = self.build_folder / _TRACE
        trace = read_trace(log.read_bytes()) if log.is_file() and not log.is_symlink() else None
        log.unlink(missing_ok=True)
        return result, trace

    def forget_configuration(self) -> None:
        """Make the next build start from an empty build folder."""
        (self.folder / CONFIGURED).unlink(missing_ok=True)

    def empty_build(self) -> None:
        """Empty the build folder. The cache brings the objects back."""
        self.forget_configuration()
        for path in self.build_folder.iterdir():
            remove_tree(path)

    def disk_fix(self, output: str = "") -> str:
        """The fix for a full disk, if that is why a command failed."""
        # nvcc can fail without a message when it cannot write, and it removes its temporary files as it goes.
        full = "No space left on device" in output or shutil.disk_usage(self.folder).free < _ROOM_TO_COMPILE
        return DISK_FULL if full else ""

    def read_table(self, name: str) -> dict[str, tuple[str, ...]]:
        """Read a file of `key;value;...` lines that kbuild's code in the sandbox wrote into the build folder."""
        path = self.build_folder / name
        if path.is_symlink() or not path.is_file():
            return {}
        rows = sorted(line.split(";") for line in path.read_text(errors="replace").splitlines())
        return {key: tuple(values) for key, *values in rows}

    def put_tool(self, name: str, text: bytes, mode: int = 0o644) -> None:
        path = self.folder / "tools" / name
        # A file that is unchanged must keep its time, or CMake would run again.
        if not path.exists() or path.read_bytes() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(text)
            path.chmod(mode)

    def ship(self, *names: str) -> None:
        """Copy files of kbuild's `shipped` package into the tools folder."""
        for name in names:
            self.put_tool(name, (shipped.FOLDER / name).read_bytes())

    def with_users_paths(self, text: str) -> str:
        """Replace the sandbox's paths in a message, so that an editor can open the files that it names."""
        text = text.replace(f"{self.path(paths.TOOLS)}/tilelang/", f"{self.folder}/tools/tilelang/")
        return text.replace(f"{self.path(paths.SOURCES)}/", f"{self.job.project.root}/")


def state_folders(project: Project) -> tuple[Path, Path]:
    """The two places where a project's cell folders can be."""
    return project.folder / STATE, cache.entry_path("projects", digest_of(str(project.folder))[:24])


def cell_folder_of(job: Job) -> Path:
    """Return `.kbuild/CELL` in the project, or a folder in the cache if that is read-only or would confuse nvcc."""
    state, in_cache = state_folders(job.project)
    # nvcc splits paths at commas and hands them to a shell. In a sandbox it never sees this path.
    confuses_nvcc = not job.hermetic and re.search(r"[^\w/.@+ -]", str(state))
    if confuses_nvcc or not os.access(state if state.exists() else job.project.folder, os.W_OK):
        state = in_cache
    state.mkdir(parents=True, exist_ok=True)
    if not (state / ".gitignore").exists():
        (state / ".gitignore").write_text("*\n")
    return state / (job.cell.id if job.hermetic else f"{job.cell.id}-{job.runner.name}")


@contextlib.contextmanager
def open_workspace(
    job: Job, tools: Tools, session: Session, *, log: str = "build.log", writable_sources: bool = False
) -> Iterator[Workspace]:
    """Lock the cell's folder, and bring its copy of the sources up to date."""
    cell_folder = cell_folder_of(job)
    cell_folder.mkdir(exist_ok=True)
    folder = tools.runner.workspace(cell_folder)
    waiting = Notice(f"waiting for another build that is using {folder}")
    with (
        cache.using("projects", cell_folder.parent.name),
        locked(folder / "lock", on_wait=lambda: session.notify(waiting), cancel=session.cancel),
        cache.using("objects", import_name(job.project.name).replace(UNKNOWN, "unnamed")) as objects,
        (cell_folder / log).open("a", buffering=1, errors="replace") as log_file,
    ):
        build = Mount(folder / "build", paths.BUILD, writable=True)
        own = (
            Mount(folder / "tools", paths.TOOLS),
            build,
            Mount(folder / "tmp", paths.TEMP, writable=True),
            Mount(objects / "headers", paths.OBJECTS, writable=True),
        )
        remove_tree(folder / "tmp")
        remove_tree(folder / "out")
        remove_tree(objects / "ccache")  # kbuild 0.1 kept up to 20 GB there.
        for path in (folder / "out", *(mount.host for mount in own)):
            path.mkdir(parents=True, exist_ok=True)
        sources = with_placed_sources(job, tools.trees)
        mirror(sources, folder / "src")
        provide_named_sources(job, tools.trees, folder / "tools")
        mounts = (Mount(folder / "src", paths.SOURCES, writable=writable_sources), *own, *tools.mounts)
        sandbox = Sandbox(mounts=mounts, env=_environment(job), cwd=tools.runner.path(build))
        workspace = Workspace(
            job=job,
            tools=tools,
            session=session,
            sources=sources,
            folder=folder,
            object_cache=objects,
            sandbox=sandbox,
            log=log_file,
        )
        workspace.ship("strip.sh", "unit.h", "KbuildSources.cmake", *HOOKS.values())
        # An engine runs the build as this user or as root. Both get one name, so that it cannot change a wheel.
        users = [f"{_USER}:x:{uid}:{uid}::{paths.TEMP}:/bin/bash\n" for uid in {0, os.getuid()}]
        workspace.put_tool("passwd", "".join(users).encode())
        tools.runner.provide(sandbox)
        for name, program in compiled_helpers(job, tools, build).items():
            workspace.put_tool(name, program, 0o755)
        yield workspace


def _environment(job: Job) -> dict[str, str]:
    env = {"SOURCE_DATE_EPOCH": str(EPOCH), **job.recipe.build.env, "NINJA_STATUS": "[%f/%t] "}
    if not job.hermetic:
        return env
    defaults = {"HOME": paths.TEMP, "LC_ALL": "C", "TZ": "UTC", "CMAKE_PREFIX_PATH": job.library_prefix}
    defaults |= {"USER": _USER, "LOGNAME": _USER}
    if job.is_cross:
        defaults["CMAKE_TOOLCHAIN_FILE"] = f"{paths.PREFIX}/bin/cross.cmake"
    return defaults | env
