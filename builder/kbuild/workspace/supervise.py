"""Runs a build within the budget, and runs it again with fewer jobs if a compiler is killed for lack of memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from kbuild.errors import FailedError, KbuildError
from kbuild.model import sandbox as paths
from kbuild.model.forms import format_size
from kbuild.system.process import Finished
from kbuild.workspace.launches import ABANDONED, Launches
from kbuild.workspace.steps.context import Context
from kbuild.workspace.steps.costs import CompiledFile, Costs
from kbuild.workspace.steps.launcher import serving
from kbuild.workspace.steps.records import StepCache
from kbuild.workspace.workspace import Workspace

_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")
# Ninja prints FAILED, then the command, and then its output.
_NINJA_FAILURE = re.compile(r"^FAILED: .*\n(.*)\n((?:(?!\[\d+/\d+\] |ninja: ).*\n)*)", re.M)
_OUT_OF_MEMORY = re.compile(
    r"died due to signal 9\b|Killed signal terminated program|terminated with signal 9\b|^Killed$"
    r"|^\S*sh: .*\bKilled\b|virtual memory exhausted|^\S+: out of memory allocating"
    r"|[Cc]atastrophic error: out of memory|^LLVM ERROR: out of memory|^ptxas fatal *: Memory allocation failure",
    re.M,
)
_KILLED = (-9, 137)
_MOST_ERROR_LINES = 60
_SLOW_SECONDS = 5
_MOST_WAITING = 128


@dataclass(frozen=True)
class BuildFailure:
    source: str  # The file that did not compile, or "" if something else failed.
    message: str  # The compiler's own words, or else the end of the log.
    log: str


def run_build(
    workspace: Workspace, start: Callable[[int], list[str]], explain: Callable[[BuildFailure], KbuildError]
) -> list[CompiledFile]:
    """`start` prepares a build with the given number of jobs, and returns its command."""
    budget = workspace.session.budget
    costs = Costs(workspace.object_cache / "costs.json")
    files: dict[str, list[CompiledFile]] = {}
    looks_ahead = True
    while True:
        limits = budget.limits
        result, launches = _attempt(workspace, start, costs, looks_ahead=looks_ahead)
        if launches.error:
            raise launches.error
        attempted = launches.finished
        source, message = ("", "") if result.ok else first_failure(result, launches.just_failed)
        out_of_memory = bool(_OUT_OF_MEMORY.search(message))
        # A compiler that met an error stopped short of its peak.
        costs.learn([file for file in attempted if file.source != source or out_of_memory])
        files = _with_attempt(files, attempted)
        looks_ahead = False
        if launches.has_abandoned and not _real_failures(result):
            continue  # The project may have expected that failure, and then the compiles that were stopped are missing.
        if result.ok:
            return _for_report(workspace, [file for same_source in files.values() for file in same_source])
        if not out_of_memory and result.code not in _KILLED:
            raise explain(BuildFailure(_short_name(workspace, source), message, result.stdout))
        killed = f"the compiler of {_short_name(workspace, source) or 'a build step'} was killed for lack of memory"
        if not budget.shrink(limits, threaded=any(file.threads > 1 for file in attempted)):
            raise FailedError(
                f"{killed}, even with one job and one thread",
                fix=f"give the build more than {format_size(budget.memory)}, or split that file's instantiations",
                output=workspace.with_users_paths(message),
            )
        files.pop(source, None)
        workspace.warn(f"{killed}: trying again with --jobs {budget.jobs}")


def _with_attempt(files: dict[str, list[CompiledFile]], attempted: list[CompiledFile]) -> dict[str, list[CompiledFile]]:
    """A source that an earlier attempt compiled keeps that attempt's figures, since this one found it in the cache."""
    latest: dict[str, list[CompiledFile]] = {}
    for file in attempted:
        latest.setdefault(file.source, []).append(file)
    return latest | {source: same for source, same in files.items() if not all(file.cached for file in same)}


def _attempt(
    workspace: Workspace, start: Callable[[int], list[str]], costs: Costs, *, looks_ahead: bool
) -> tuple[Finished, Launches]:
    done = 0
    total = None

    def show() -> None:
        names = ", ".join(source.rpartition("/")[2] for source in launches.running[:3])
        workspace.progress(f"compiling {names}" if names else "building", done, total)

    def on_line(line: str) -> None:
        nonlocal done, total
        if match := _NINJA_STATUS.match(line):
            done, total = map(int, match.groups())
            show()

    session = workspace.session
    budget = session.budget
    tools = workspace.tools
    cache = StepCache(workspace.object_cache / "steps", workspace.shared) if workspace.job.hermetic else None
    context = Context(
        cell_id=workspace.job.cell.id,
        tools_id=tools.id,
        compilers_id=tools.compilers_id,
        budget=budget,
        costs=costs,
        cache=cache,
        reads_cache=session.use_cache,
        splits=session.splits_compiles,
        workers=workspace.workers,
        on_change=show,
    )
    # An idle core should find a step waiting, although each compile spends a moment on this machine between its steps.
    jobs = max(budget.jobs, 2 * workspace.workers.cores) if workspace.workers else budget.jobs
    offered = max(jobs, _files_worth_ordering(costs)) if looks_ahead else jobs
    launches = Launches(context, tools.sdk.slow_headers, stops_early=offered > jobs)
    with serving(workspace.folder / "tools", launches.serve) as is_serving:
        if not is_serving:  # Then only the number of jobs can keep the build within its memory.
            offered = max(1, min(budget.jobs, budget.memory // costs.peak("", "")))
        try:
            result = workspace.run(start(offered), on_line)
        finally:
            launches.stop()
    if cache:
        cache.trim()
    return result, launches


def _files_worth_ordering(costs: Costs) -> int:
    """kbuild can start the slowest file first only if the build system hands it all the files at once."""
    seconds = costs.every_file().values()
    return min(len(seconds), _MOST_WAITING) if max(seconds, default=0) >= _SLOW_SECONDS else 0


def _real_failures(result: Finished) -> list[re.Match[str]]:
    return [failure for failure in _NINJA_FAILURE.finditer(result.stdout) if ABANDONED not in failure[2]]


def first_failure(result: Finished, just_failed: str) -> tuple[str, str]:
    """The source that did not compile, and what the compiler said about it."""
    if failures := _real_failures(result):
        failure = failures[0]
        named = re.search(r""" -c (?!-)(?:["']([^"']+)["']|(\S+))""", failure[1])
        source = (named[1] or named[2]) if named else ""
        text = failure[2]
    elif just_failed:  # The project does not build with Ninja.
        source = just_failed
        text = result.stdout.partition("Traceback (most recent call last)")[0]
    else:
        return "", result.tail()
    lines = text.strip().splitlines()
    if len(lines) > _MOST_ERROR_LINES:
        # Warnings may come before the error, and template backtraces after it.
        first_error = next((index for index, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
        lines = lines[max(0, first_error - 5) :][:_MOST_ERROR_LINES]
    return source, "\n".join(lines)


def _short_name(workspace: Workspace, source: str) -> str:
    return source.removeprefix(f"{workspace.path(paths.SOURCES)}/").removeprefix(f"{workspace.path(paths.TOOLS)}/")


def _for_report(workspace: Workspace, files: list[CompiledFile]) -> list[CompiledFile]:
    """The slowest file comes first. The stubs that stand for a framework's libraries are of no interest to users."""
    stubs = tuple(f"{mount.guest}/stubs/" for mount in workspace.tools.mounts)
    own = sorted((file for file in files if not file.source.startswith(stubs)), key=lambda file: -file.seconds)
    top = f"{workspace.path(paths.SOURCES)}/"
    return [
        structs.replace(file, source=_short_name(workspace, file.source), reason=file.reason.replace(top, ""))
        for file in own
    ]
