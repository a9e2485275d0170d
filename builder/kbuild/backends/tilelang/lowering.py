"""Lowers the recipe's argument sets that the cache does not have."""

import contextlib
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from kbuild.backends.tilelang.sandbox import Script, ScriptFailed, explain, read_result, run_script
from kbuild.errors import FailedError
from kbuild.model.tilelang import VERSIONS, Lowered, Task
from kbuild.system.files import write_atomic
from kbuild.workspace.fingerprint import digest_of, this_kbuild
from kbuild.workspace.venv import provide_python
from kbuild.workspace.workspace import Workspace


class _Answer(Struct, kw_only=True):
    lowered: Lowered
    read: tuple[str, ...]  # These files of the project were opened.


def lower(workspace: Workspace, tasks: Sequence[Task]) -> list[tuple[Task, Lowered]]:
    """A cached result holds for as long as the files that its factory read are unchanged."""
    job = workspace.job
    hashes = {name.removeprefix(job.project.prefix): file.sha256 for name, file in workspace.sources.files.items()}
    # Only the reads below the project's folder are recorded, so every file above it counts.
    above = [file.sha256 for name, file in workspace.sources.files.items() if not name.startswith(job.project.prefix)]
    # The names of all files count too, because a new module can hide another.
    common = digest_of(this_kbuild().digest, workspace.tools.id, job.recipe.build.env, sorted(hashes), above)
    entries = {workspace.object_cache / "lowered" / f"{digest_of(common, task)}.json": task for task in tasks}
    results = {}
    if job.hermetic and workspace.session.use_cache:  # kbuild cannot know what the host's Python has installed.
        for entry in entries:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                read, lowered = msgspec.json.decode(entry.read_bytes(), type=tuple[dict[str, str], Lowered])
                if read.items() <= hashes.items():
                    results[entry] = lowered
    if missing := [entry for entry in entries if entry not in results]:

        def keep(index: int, answer: _Answer) -> None:
            results[missing[index]] = answer.lowered
            read = {name: hashes[name] for name in answer.read if name in hashes}
            write_atomic(missing[index], msgspec.json.encode((read, answer.lowered)))

        _run(workspace, [entries[entry] for entry in missing], keep)
    return [(task, results[entry]) for entry, task in entries.items()]


def _run(workspace: Workspace, tasks: list[Task], keep: Callable[[int, _Answer], None]) -> None:
    """Each result is handed to `keep` as soon as it is ready, so that a build which fails later does not lose it."""

    def take(name: str) -> None:
        try:
            keep(int(name), read_result(workspace, name, _Answer))
        except msgspec.ValidationError as error:
            raise _unsupported(tasks[int(name)], f"its names must be ASCII ({error})") from None

    status = f"lowering {', '.join(sorted({task.kernel for task in tasks}))}"
    version = VERSIONS[workspace.job.recipe.tilelang.version]
    request = {"tasks": tasks, "checks_assumptions": version.checks_assumptions}
    script = Script(name="lower", request=request, status=status, most_processes=len(tasks))
    try:
        run_script(workspace, provide_python(workspace), script, take)
    except ScriptFailed as failed:
        task = tasks[int(failed.failure.subject)]
        if failed.failure.unsupported:
            raise _unsupported(task, failed.failure.unsupported) from None
        message = f"{task.call} cannot be lowered for sm_{task.arch}"
        raise explain(workspace, failed.failure, message, f"tilelang.kernels.{task.kernel}") from None


def _unsupported(task: Task, reason: str) -> FailedError:
    message = f"{task.call} cannot become an operator: {reason}"
    return FailedError(message, where=f"tilelang.kernels.{task.kernel}", fix="change the kernel")
