"""Runs a build within the budget, and runs it again with fewer jobs if a compiler is killed for lack of memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec import structs

from kbuild.errors import FailedError, KbuildError
from kbuild.model import sandbox as paths
from kbuild.model.diagnostics import Diagnostic
from kbuild.model.forms import format_size
from kbuild.system.files import write_atomic
from kbuild.system.process import Finished
from kbuild.workspace.launches import ABANDONED, Compile, Launches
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


@dataclass(frozen=True)
class Compiled:
    files: list[CompiledFile]
    commands: list[Compile]  # These are in the order of their objects' names, however many jobs there were.
    diagnostics: list[Diagnostic]  # These name the sources as they are named in a container.

    def followed_by(self, later: "Compiled") -> "Compiled":
        files = sorted([*self.files, *later.files], key=lambda file: -file.seconds)
        return Compiled(files, self.commands + later.commands, self.diagnostics + later.diagnostics)


def run_build(
    workspace: Workspace, start: Callable[[int], list[str]], explain: Callable[[BuildFailure], KbuildError]
) -> Compiled:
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
        commands = _all_compiles(workspace, launches.succeeded)
        source, message = ("", "") if result.ok else first_failure(result, launches.just_failed)
        out_of_memory = bool(_OUT_OF_MEMORY.search(message))
        # A compiler that met an error stopped short of its peak.
        costs.learn([file for file in attempted if file.source != source or out_of_memory])
        files = _with_attempt(files, attempted)
        looks_ahead = False
        if launches.has_abandoned and not _real_failures(result):
            continue  # The project may have expected that failure, and then the compiles that were stopped are missing.
        if result.ok:
            said = [found for command in commands for found in command.diagnostics]
            return Compiled(
                _for_report(workspace, [file for same_source in files.values() for file in same_source]),
                commands,
                [found.with_folder(workspace.path(paths.SOURCES), paths.SOURCES) for found in said],
            )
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


def _all_compiles(workspace: Workspace, latest: dict[str, Compile]) -> list[Compile]:
    """Under the host runner, the build system passes over unchanged files, so their last compiles are added."""
    if not workspace.job.hermetic:
        record = workspace.build_folder / "compiles.json"
        if record.exists():
            latest = msgspec.json.decode(record.read_bytes(), type=dict[str, Compile]) | latest
        write_atomic(record, msgspec.json.encode(latest))
    return [latest[name] for name in sorted(latest)]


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

    def show(started: str = "") -> None:
        # Naming only the latest file keeps a log to one line for each.
        own = [source for source in (*launches.running, started) if source and not _is_stub(workspace, source)]
        workspace.progress(f"compiling {_short_name(workspace, own[-1])}" if own else "building", done, total)

    def on_line(line: str) -> None:
        nonlocal done, total
        if match := _NINJA_STATUS.match(line):
            done, total = map(int, match.groups())
            show()

    session = workspace.session
    budget = session.budget
    tools = workspace.tools
    profile = workspace.job.cell.profile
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
        profile=profile,
        source_root=session.source_root if cache and profile != "release" else None,
        workers=workspace.workers,
        on_change=show,
    )
    # An idle core should find a step waiting, although each compile spends a moment on this machine between its steps.
    jobs = max(budget.jobs, 2 * workspace.workers.cores) if workspace.workers else budget.jobs
    offered = max(jobs, _files_worth_ordering(costs)) if looks_ahead else jobs
    launches = Launches(context, tools.sdk.slow_headers, stops_early=offered > jobs)
    with serving(workspace.folder / "tools", launches.serve) as is_serving:
        if not is_serving and profile != "release":
            message = f"--profile {profile} needs a socket, which the file system of {workspace.folder} cannot hold"
            raise FailedError(message, fix="build in a folder on a local disk")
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
        named = re.search(r""" -(?:c|fatbin) (?!-)(?:["']([^"']+)["']|(\S+))""", failure[1])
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


def _is_stub(workspace: Workspace, source: str) -> bool:
    """The stubs that stand for a framework's libraries are of no interest to users."""
    return source.startswith(tuple(f"{mount.guest}/stubs/" for mount in workspace.tools.mounts))


def _for_report(workspace: Workspace, files: list[CompiledFile]) -> list[CompiledFile]:
    """The slowest file comes first."""
    own = sorted((file for file in files if not _is_stub(workspace, file.source)), key=lambda file: -file.seconds)
    top = f"{workspace.path(paths.SOURCES)}/"
    return [
        structs.replace(file, source=_short_name(workspace, file.source), reason=file.reason.replace(top, ""))
        for file in own
    ]
