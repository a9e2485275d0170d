"""Runs the steps of one compile. Each comes from a cache, or else runs on a cluster or on this machine."""

import posixpath
import shlex
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kbuild.workspace.fingerprint import digest_of
from kbuild.workspace.steps.context import Compilation
from kbuild.workspace.steps.inputs import FOLDER, WHOLE_COMMAND, Inputs, digest, files_among
from kbuild.workspace.steps.launcher import Invocation, Launcher, Ran
from kbuild.workspace.steps.plan import PREPROCESS, Plan, Step
from kbuild.workspace.steps.profiles import renamed_sources
from kbuild.workspace.steps.remote import Check, RemoteStep, left_behind
from kbuild.workspace.steps.trace import Trace

QUICK_STEP_PEAK = 256 << 20
# A host compile that has to run on this machine is put behind the command in this variable, if the build sets one.
_PREFIX_VARIABLE = "KBUILD_COMPILE_PREFIX"


class CannotSplitError(Exception):
    """The command has to go to its compiler as it is."""


class StepRunner:
    def __init__(self, compilation: Compilation, plan: Plan, scratch: str, launcher: Launcher) -> None:
        self._compilation = compilation
        self._context = compilation.context
        self._plan = plan
        self._scratch = scratch
        self._launcher = launcher
        self._messages: dict[Step, bytes] = {}
        self.preprocessing: list[Trace] = []
        self.traces: list[Trace] = []  # Those of every step that ran.
        self.inherited: set[str] = set()  # The inputs of the steps that came from a cache.

    def run(self) -> tuple[int, bytes]:
        """Return the compile's exit code and messages. Steps that do not depend on each other run at once."""
        futures = []
        producers: dict[str, Future[int]] = {}
        with ThreadPoolExecutor(len(self._plan.steps)) as threads:
            for step in self._plan.steps:
                futures.append(threads.submit(self._after, [producers[path] for path in step.inputs], step))
                producers |= dict.fromkeys(step.outputs, futures[-1])
        messages = self._plan.messages
        for step, future in zip(self._plan.steps, futures, strict=True):
            code = future.result()
            messages += self._messages.get(step, b"")
            if code:
                return code, messages
        return 0, messages

    def _after(self, earlier: Sequence[Future[int]], step: Step) -> int:
        if code := next(filter(None, (future.result() for future in earlier)), 0):
            return code
        with self._launcher.duplicate() as launcher:
            if step.key is not None:
                return self._find_or_run(step, launcher)
            ran = self._run_quick(step, launcher)
            self._messages[step] = ran.messages
            if (root := self._context.source_root) and ran.code == 0:
                for path in filter(self._is_for_cicc, step.outputs):
                    launcher.write(path, renamed_sources(launcher.read(path) or b"", root))
            return ran.code

    def _is_for_cicc(self, path: str) -> bool:
        return any(step.name == "cicc" and path in step.inputs for step in self._plan.steps)

    def _command(self, step: Step) -> Invocation:
        return Invocation(step.argv, self._compilation.command.cwd, self._plan.env)

    def _run_quick(self, step: Step, launcher: Launcher) -> Ran:
        with self._compilation.slot(QUICK_STEP_PEAK):
            ran = launcher.run_traced(self._command(step))
        self._compilation.note_run(step.label, ran)
        if ran.trace is None:
            raise CannotSplitError
        self.traces.append(ran.trace)
        if step.name == PREPROCESS:
            self.preprocessing.append(ran.trace)
        return ran

    def _find_or_run(self, step: Step, launcher: Launcher) -> int:
        context = self._context
        assert context.cache
        if step.preprocessor and self._run_quick(step.preprocessor, launcher).code:
            raise CannotSplitError
        deciding = step.preprocessor.outputs if step.preprocessor else step.inputs
        digests = [digest(launcher.read(path) or b"") for path in deciding]
        key = digest_of(context.compilers_id, step.key, digests)
        command = self._command(step)

        def holds(inputs: Inputs) -> bool:
            return context.digests.states(launcher, inputs, command) == inputs

        with context.alone_with(key, self._compilation.cancel):
            if context.reads_cache and (found := context.cache.find(key, holds)):
                for index, data in found.outputs.items():
                    launcher.write(step.outputs[int(index)], data)
                self._compilation.note_found(step.label, found)
                self._messages[step] = found.record.messages
                self.inherited |= found.record.inputs.keys() - {WHOLE_COMMAND}
                return 0
            ran = self._run_remotely(step, digests, launcher) or self._run_here(step, launcher)
            self._messages[step] = ran.messages
            if ran.code == 0:
                self._keep(key, step, ran, launcher)
            return ran.code

    def _run_here(self, step: Step, launcher: Launcher) -> Ran:
        compilation = self._compilation
        command = self._command(step)
        prefix = shlex.split(command.env.get(_PREFIX_VARIABLE, ""))
        with compilation.slot(self._context.costs.peak(compilation.source, step.label)), compilation.compiling():
            ran = launcher.run_traced(Invocation((*prefix, *command.argv), command.cwd, command.env))
        compilation.note_run(step.label, ran)
        return ran

    def _run_remotely(self, step: Step, digests: Sequence[str], launcher: Launcher) -> Ran | None:
        """Return None if there is no cluster, or if the result there could differ from the result here."""
        context = self._context
        if context.workers is None:
            return None
        self._compilation.check_cancelled()
        command = self._command(step)
        states = context.digests.states(launcher, {*self._preprocessed(), *step.inputs}, command)
        folders = {path for path, state in states.items() if state == FOLDER}
        check = None
        if step.preprocessor:
            check = Check(self._command(step.preprocessor), step.preprocessor.outputs[0], digests[0])
        travelling = RemoteStep(
            command=command,
            files=files_among(states),
            folders=tuple(sorted({command.cwd, self._scratch, *folders, *map(posixpath.dirname, step.outputs)})),
            outputs=step.outputs,
            check=check,
        )
        source = self._compilation.source
        title = f"{step.label} of {posixpath.basename(source)}"
        peak = context.costs.peak(source, step.label)
        with self._compilation.compiling():
            result, node = context.workers.run(
                title, travelling, peak, lambda path: launcher.read(path) or b"", self._compilation.cancel
            )
        if result is None or result.ran.trace is None:
            return None
        # The step may have looked for a file that was not sent, as the assembler does for `.incbin`.
        unsent = result.ran.trace.consulted - travelling.files.keys()
        if files_among(context.digests.states(launcher, self._outside_scratch(unsent), command)):
            return None
        for path, data in result.outputs.items():
            launcher.write(path, data)
        self._compilation.note_run(step.label, result.ran, node)
        return result.ran

    def _keep(self, key: str, step: Step, ran: Ran, launcher: Launcher) -> None:
        context = self._context
        assert context.cache
        if ran.trace is None:
            raise CannotSplitError
        self.traces.append(ran.trace)
        if ran.trace.lists_folders or left_behind(ran, step.outputs, launcher):
            return
        variables = [f"${name}" for name in ran.trace.variables]
        names = [*self._outside_scratch(ran.trace.consulted), *variables, WHOLE_COMMAND]
        states = context.digests.states_since(launcher, names, self._command(step), self._compilation.started_ns)
        if states is None:
            return
        files = files_among(states)
        if files.keys() <= self._preprocessed():
            # The key covers how the preprocessor found these files, so other search paths need not matter.
            states = files | {name: states[name] for name in variables}
        read = {str(index): launcher.read(path) for index, path in enumerate(step.outputs)}
        outputs = {index: data for index, data in read.items() if data is not None}
        context.cache.keep(key, states, outputs, ran.messages, ran.cpu_seconds)

    def _preprocessed(self) -> set[str]:
        return set().union(*(trace.consulted for trace in list(self.preprocessing)))

    def _outside_scratch(self, paths: frozenset[str]) -> list[str]:
        return [path for path in paths if not f"{path}/".startswith(f"{self._scratch}/")]
