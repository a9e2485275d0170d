"""Provides what `kbuild compile` needs the project's lock for: TileLang kernels, and the packages of build.headers."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from kbuild.backends.tilelang.lowering import lower
from kbuild.backends.tilelang.operators import group_operators
from kbuild.inputs.rootfs import installed_toolchain
from kbuild.model.arch import capability_of
from kbuild.model.events import Listener
from kbuild.model.forms import PathLike
from kbuild.model.sandbox import PREFIX
from kbuild.model.tilelang import Lowered, Task, plan_tasks
from kbuild.nvrtc.compiler import Unit
from kbuild.nvrtc.work import CompileOptions, Work
from kbuild.planning.jobs import plan_jobs, runner_for
from kbuild.planning.load import load_project
from kbuild.planning.locking import locks_for
from kbuild.planning.matrix import plan_cells
from kbuild.planning.selection import select_cells
from kbuild.system.files import write_atomic
from kbuild.workspace.budget import machine_budget
from kbuild.workspace.tools import ToolchainPool
from kbuild.workspace.workspace import Session, Workspace, open_workspace

# Only nvcc knows a kernel's other flags.
_KNOWN_TO_NVRTC = re.compile(r"-[DU]|--?(use_fast_math|ptxas-options|maxrregcount|fmad|ftz|prec-)")
_PRELUDE = "#include <tl_templates/cuda/nvrtc_std.h>\n#include <cuda_device_runtime_api.h>\n"


@contextlib.contextmanager
def header_folder(recipe: PathLike | None, notify: Listener) -> Iterator[Path]:
    project = load_project(recipe)
    ((lock, *_),) = locks_for(project, plan_cells(project.recipe, select_cells())[:1], frozen=False, notify=notify)
    with installed_toolchain(lock.toolchain, notify) as toolchain:
        yield toolchain.root / PREFIX[1:] / "include"


def lower_kernels(
    recipe: PathLike | None, names: list[str], archs: tuple[str, ...], options: CompileOptions, notify: Listener
) -> list[Work]:
    """Lower the kernels in the sandbox, with the same cache as a build."""
    project = load_project(recipe)
    runner = runner_for(project, options.sandbox.runner, options.sandbox.python)
    selection = select_cells(options.sm, cuda=project.recipe.matrix.cuda[0] if runner.hermetic else ())
    jobs = plan_jobs(project, selection, runner, notify)
    gpus = set(map(capability_of, archs))
    tasks = {(task.kernel, task.index, task.arch): task for job in jobs for task in plan_tasks(job.recipe, job.cell)}
    wanted = [task for task in tasks.values() if task.kernel in names and capability_of(task.arch) in gpus]
    session = Session(budget=machine_budget(), notify=notify, use_cache=options.use_cache)
    # Lowering depends only on the architecture, so the first cell's sandbox serves them all.
    with (
        ToolchainPool(notify) as pool,
        open_workspace(jobs[0], pool.tools_for(jobs[0]), session, log="compile.log") as workspace,
    ):
        results = lower(workspace, wanted)
        group_operators(project.recipe, results)  # This refuses the kernels that a build would refuse.
        return [_work_for(workspace, task, lowered) for task, lowered in results]


def _work_for(workspace: Workspace, task: Task, lowered: Lowered) -> Work:
    stem = f"{task.kernel}.{task.index}"
    path = workspace.folder / "quick" / f"{stem}.sm_{task.arch}.cu"
    source = _PRELUDE + lowered.source
    write_atomic(path, source.encode())
    includes = [f"-I{folder}" for folder in lowered.includes]
    for guest, host in workspace.tools.sites.items():  # NVRTC runs outside the sandbox.
        includes = [flag.replace(f"-I{guest}/", f"-I{host}/") for flag in includes]
    options = ("-std=c++20", "-default-device", "-w", *includes, *filter(_KNOWN_TO_NVRTC.match, lowered.flags))
    unit = Unit(name=str(path), source=source, options=options, headers=workspace.job.recipe.tilelang.version)
    shared_memory = {name: entry.shared_memory for name, entry in lowered.entries.items()}
    return Work(name=task.call, stem=stem, arch=task.arch, unit=unit, shared_memory=shared_memory)
