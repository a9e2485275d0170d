"""Compiles the two programs of kbuild's own that run in the sandbox: the launcher and the tracer."""

import os
import tempfile
from pathlib import Path

from kbuild import shipped
from kbuild.errors import DISK_FULL, FailedError
from kbuild.inputs.rootfs import triple_of
from kbuild.model.events import ignore
from kbuild.model.sandbox import Mount, Sandbox
from kbuild.system import cache
from kbuild.system.process import run
from kbuild.workspace.fingerprint import digest_of
from kbuild.workspace.job import Job
from kbuild.workspace.steps.trace import TRACER
from kbuild.workspace.tools import Tools

LAUNCHER = "launch"
_SOURCES = ("launch.c", "trace.c")
_ARGUMENTS = {LAUNCHER: ["launch.c"], TRACER: ["-O1", "-shared", "-fPIC", "-fno-builtin", "trace.c", "-ldl"]}


def compiled_helpers(job: Job, tools: Tools, build: Mount) -> dict[str, bytes]:
    """Return each program by its name. If the cache lacks them, they are compiled in the `build` folder."""
    sources = {name: (shipped.FOLDER / name).read_bytes() for name in _SOURCES}
    # They run on this machine, whichever CPU the wheel is for.
    compiler = f"{triple_of(job.host)}-gcc" if job.is_cross else "cc"

    def compile_into(entry: Path) -> None:
        with tempfile.TemporaryDirectory(dir=build.host) as scratch:
            for name, text in sources.items():
                Path(scratch, name).write_bytes(text)
            # This sandbox has none of the recipe's variables, because other projects will use the result.
            folder = f"{tools.runner.path(build)}/{Path(scratch).name}"
            sandbox = Sandbox(mounts=(build,), cwd=folder, env={"TMPDIR": folder})
            for name, arguments in _ARGUMENTS.items():
                result = run(tools.runner.command(sandbox, [compiler, "-o", name, *arguments]))
                if not result.ok:
                    fix = DISK_FULL if "No space left on device" in result.tail() else "see above"
                    raise FailedError("the C compiler does not work", fix=fix, output=result.tail())
                (entry / name).write_bytes(Path(scratch, name).read_bytes())

    # Machines that share a home folder may have different versions of glibc.
    system = None if job.hermetic else os.confstr("CS_GNU_LIBC_VERSION")
    key = digest_of(tools.compilers_id, compiler, sources, system)[:24]
    with cache.filled("probes", key, compile_into, ignore) as entry:
        return {name: (entry / name).read_bytes() for name in _ARGUMENTS}
