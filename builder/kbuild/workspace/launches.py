"""Serves the launchers of one run of a build, and records what each compile cost."""

import os
from collections.abc import Sequence

from kbuild.errors import KbuildError
from kbuild.frameworks.base import SlowHeaders
from kbuild.system.process import Cancelled
from kbuild.workspace.steps.advice import advice_on, parsing_seconds
from kbuild.workspace.steps.compiler import Compiler, Outcome
from kbuild.workspace.steps.context import Compilation, Context
from kbuild.workspace.steps.costs import CompiledFile, CompileStep
from kbuild.workspace.steps.launcher import FileStatus, Launcher
from kbuild.workspace.steps.plan import value_after

ABANDONED = "kbuild stopped this compile, because another one failed"


class Launches:
    """With `stops_early`, a failure stops the compiles that are waiting. The build system would wait for them all."""

    def __init__(self, context: Context, slow_headers: SlowHeaders | None, *, stops_early: bool) -> None:
        self._context = context
        self._slow_headers = slow_headers
        self._stops_early = stops_early
        self._active: list[Compilation] = []
        self.finished: list[CompiledFile] = []
        self.just_failed = ""  # A source that did not compile. If others start after it, it was only a probe.
        self.has_abandoned = False
        self.error: KbuildError | None = None  # A fault of the cluster, which is none of the project's.

    @property
    def running(self) -> list[str]:
        return [compilation.source for compilation in list(self._active) if compilation.running]

    def stop(self) -> None:
        for compilation in list(self._active):
            compilation.cancel.set()

    def serve(self, launcher: Launcher) -> None:
        command = launcher.greeting()
        self.just_failed = ""
        compilation = Compilation(self._context, command, value_after(command.argv, "-c"))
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
        if outcome.code:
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
        return outcome.code, outcome.messages

    def _advice(self, compilation: Compilation, outcome: Outcome, launcher: Launcher) -> str:
        if not (
            self._slow_headers and outcome.trace and compilation.is_compiled and parsing_seconds(compilation.steps)
        ):
            return ""
        opened = sorted(outcome.trace.opened)
        statuses = zip(opened, launcher.look(opened), strict=True)
        sizes = {path: status.size for path, status in statuses if isinstance(status, FileStatus)}
        return advice_on(self._slow_headers, compilation.steps, sizes)


def busy_seconds(steps: Sequence[CompileStep]) -> float:
    """The time during which at least one of the steps ran."""
    total = 0.0
    reached = 0.0
    for step in sorted(steps, key=lambda step: step.started_at):
        end = step.started_at + step.seconds
        total += max(0.0, end - max(reached, step.started_at))
        reached = max(reached, end)
    return total
