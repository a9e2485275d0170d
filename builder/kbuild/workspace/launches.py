"""Serves the launchers of one run of a build, and records what each compile cost."""

import os
import re
from collections.abc import Sequence

from msgspec import Struct

from kbuild.errors import KbuildError, UsageError
from kbuild.frameworks.base import SlowHeaders
from kbuild.model.diagnostics import Diagnostic
from kbuild.model.sandbox import SOURCES
from kbuild.system.process import Cancelled
from kbuild.workspace.messages import read_messages
from kbuild.workspace.steps.advice import advice_on, parsing_seconds
from kbuild.workspace.steps.compiler import Compiler, Outcome
from kbuild.workspace.steps.context import Compilation, Context
from kbuild.workspace.steps.costs import CompiledFile, CompileStep
from kbuild.workspace.steps.launcher import FileStatus, Launcher
from kbuild.workspace.steps.plan import value_after
from kbuild.workspace.steps.profiles import with_profile

ABANDONED = "kbuild stopped this compile, because another one failed"


class Compile(Struct, frozen=True):
    source: str
    cwd: str
    argv: tuple[str, ...]
    diagnostics: tuple[Diagnostic, ...]


class Launches:
    """With `stops_early`, a failure stops the compiles that are waiting. The build system would wait for them all."""

    def __init__(self, context: Context, slow_headers: SlowHeaders | None, *, stops_early: bool) -> None:
        self._context = context
        self._slow_headers = slow_headers
        self._stops_early = stops_early
        self._active: list[Compilation] = []
        self.finished: list[CompiledFile] = []
        self.succeeded: dict[str, Compile] = {}  # These are listed by their objects.
        self.just_failed = ""  # A source that did not compile. If others start after it, it was only a probe.
        self.has_abandoned = False
        self.error: KbuildError | None = None  # This has a cause that the build's own output does not show.

    @property
    def running(self) -> list[str]:
        return [compilation.source for compilation in list(self._active) if compilation.running]

    def stop(self) -> None:
        for compilation in list(self._active):
            compilation.cancel.set()

    def serve(self, launcher: Launcher) -> None:
        command = with_profile(launcher.greeting(), self._context.profile)
        self.just_failed = ""
        source = value_after(command.argv, "-c") or value_after(command.argv, "-fatbin")
        compilation = Compilation(self._context, command, source)
        self._active.append(compilation)
        try:
            code, messages = self._compile(compilation, launcher)
        finally:
            self._active.remove(compilation)
        if code < 0:
            messages += os.fsencode(f"{compilation.source}: the compiler died due to signal {-code}\n")
            code = 128 - code
        launcher.finish(code, messages)

    def _compile(self, compilation: Compilation, launcher: Launcher) -> tuple[int, bytes]:
        compiler = Compiler(compilation, launcher)
        if refusal := unusable_name(compilation.command.argv[0], compilation.source):
            self.error = self.error or refusal
            return 1, f"{refusal.message}\n".encode()
        try:
            outcome = compiler.compile()
        except Cancelled:
            self.has_abandoned = True
            return 1, f"{ABANDONED}\n".encode()
        except KbuildError as error:
            self.error = self.error or error
            self.stop()
            return 1, f"{error.message}\n".encode()
        except OSError as error:
            outcome = Outcome(code=1, messages=os.fsencode(f"{error}\n"))
        messages = outcome.messages
        if root := self._context.source_root:  # cicc has been given the sources under those names.
            messages = messages.replace(os.fsencode(f"{root}/"), f"{SOURCES}/".encode())
        command = compilation.command
        if outcome.code == 0:
            said = read_messages(messages.decode(errors="replace"), compilation.source, command.cwd)
            self.succeeded[compiler.output] = Compile(compilation.source, command.cwd, command.argv, tuple(said))
        else:
            self.just_failed = self.just_failed or compilation.source
            if self._stops_early:
                self.stop()
        (status,) = launcher.look([compiler.output])
        ran = [step for step in compilation.steps if not step.cache]
        file = CompiledFile(
            source=compilation.source,
            seconds=round(busy_seconds(ran), 3),
            peak_memory=max((step.peak_memory for step in ran), default=0),
            threads=compilation.most_threads,
            cpu_seconds=round(sum(step.cpu_seconds for step in ran), 3),
            object_size=status.size if isinstance(status, FileStatus) else 0,
            cached=not compilation.is_compiled,
            steps=tuple(compilation.steps),
            reason=outcome.reason,
            advice=self._advice(compilation, outcome, launcher),
        )
        self.finished.append(file)
        return outcome.code, messages

    def _advice(self, compilation: Compilation, outcome: Outcome, launcher: Launcher) -> str:
        if not (
            self._slow_headers and outcome.trace and compilation.is_compiled and parsing_seconds(compilation.steps)
        ):
            return ""
        opened = sorted(outcome.trace.opened)
        statuses = zip(opened, launcher.look(opened), strict=True)
        sizes = {path: status.size for path, status in statuses if isinstance(status, FileStatus)}
        return advice_on(self._slow_headers, compilation.steps, sizes)


def unusable_name(compiler: str, source: str) -> UsageError | None:
    """nvcc hands a source's name to a shell, and splits the lists that it makes from it at commas."""
    found = re.search(r'[$`",]', source) if compiler.endswith("nvcc") else None
    if found is None:
        return None
    name = source.removeprefix(f"{SOURCES}/")
    return UsageError(f"nvcc cannot compile {name}, because its path holds the character {found[0]}", fix="rename it")


def busy_seconds(steps: Sequence[CompileStep]) -> float:
    """The time during which at least one of the steps ran."""
    total = 0.0
    reached = 0.0
    for step in sorted(steps, key=lambda step: step.started_at):
        end = step.started_at + step.seconds
        total += max(0.0, end - max(reached, step.started_at))
        reached = max(reached, end)
    return total
