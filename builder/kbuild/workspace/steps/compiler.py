"""Answers one compile command. Its object comes from the cache if nothing that it consulted has changed."""

import posixpath
from collections.abc import Iterable

import msgspec
from msgspec import Struct, structs

from kbuild.model.sandbox import PREFIX, TEMP
from kbuild.workspace.fingerprint import digest_of, this_kbuild
from kbuild.workspace.steps import reasons
from kbuild.workspace.steps.context import Compilation
from kbuild.workspace.steps.inputs import Inputs
from kbuild.workspace.steps.launcher import FileStatus, Launcher
from kbuild.workspace.steps.module_id import UNIT_OPTION, predict_module_id
from kbuild.workspace.steps.nvcc import dry_run_of, plan_nvcc
from kbuild.workspace.steps.plan import HOST_COMPILER, Plan, dependency_text, plan_host, value_after
from kbuild.workspace.steps.profiles import with_source_root
from kbuild.workspace.steps.records import StepCache
from kbuild.workspace.steps.running import QUICK_STEP_PEAK, CannotSplitError, StepRunner
from kbuild.workspace.steps.trace import Trace, can_change, combined

WHOLE = "whole compile"


class Outcome(Struct, frozen=True, kw_only=True):
    code: int
    messages: bytes
    trace: Trace | None = None
    reason: str = ""


class Compiler:
    def __init__(self, compilation: Compilation, launcher: Launcher) -> None:
        self._compilation = compilation
        self._context = compilation.context
        self._command = compilation.command
        self._launcher = launcher
        self._program = posixpath.basename(self._command.argv[0])
        self.output = posixpath.join(self._command.cwd, value_after(self._command.argv, "-o"))

    def compile(self) -> Outcome:
        context = self._context
        command = self._command
        # Another program may be a script or a static binary, whose reading the tracer would not see in full.
        is_known = (self._program == "nvcc" or HOST_COMPILER.fullmatch(self._program)) and not can_change(
            command.argv[0]
        )
        if context.cache is None or not is_known:
            return structs.replace(self._run_whole(traced=False), reason=reasons.NEVER_CACHED)
        identity = reasons.LastCompile(
            tools=context.tools_id,
            kbuild=this_kbuild().digest,
            source_root=context.source_root,
            cwd=command.cwd,
            argv=command.argv,
        )
        key = digest_of(identity)
        note = digest_of(context.cell_id, self._compilation.source, self.output)
        last = context.cache.swap_note(note, msgspec.json.encode(identity))
        with context.alone_with(key, self._compilation.cancel):
            if context.reads_cache and (found := context.cache.find(key, self._holds)):
                for path, data in found.outputs.items():
                    self._launcher.write(path, data)
                self._compilation.note_found(WHOLE, found)
                return Outcome(code=0, messages=found.record.messages)
            reason = self._reason(context.cache, key, identity, last)
            # Plain nvcc writes its process id into code for a debugger, so only the steps give that reproducibly.
            splits = context.splits or context.source_root or not {"-G", "--device-debug"}.isdisjoint(command.argv)
            outcome = (splits and self._run_in_steps()) or self._run_whole(traced=True)
            if outcome.code == 0 and outcome.trace:
                self._keep(context.cache, key, outcome.trace, outcome.messages)
            return structs.replace(outcome, reason=reason)

    def _holds(self, inputs: Inputs) -> bool:
        return self._context.digests.states(self._launcher, inputs, self._command) == inputs

    def _reason(self, cache: StepCache, key: str, identity: reasons.LastCompile, last: bytes | None) -> str:
        if not self._context.reads_cache:
            return reasons.NO_CACHE
        if last and (change := reasons.changed_command(msgspec.json.decode(last, type=reasons.LastCompile), identity)):
            return change
        records = cache.records(key)
        if not records:
            return reasons.NOT_KEPT if last else reasons.NEW
        before = records[0].inputs
        return reasons.changed_inputs(before, self._context.digests.states(self._launcher, before, self._command))

    def _run_whole(self, *, traced: bool) -> Outcome:
        compilation = self._compilation
        command = self._command
        architectures = sum("arch=compute_" in word for word in command.argv)  # nvcc can use one thread for each.
        peak = self._context.costs.peak(compilation.source, WHOLE)
        with compilation.slot(peak, max(1, architectures)) as threads, compilation.compiling(threads):
            if threads > 1:
                command = structs.replace(command, argv=(*command.argv, f"--threads={threads}"))
            ran = self._launcher.run_traced(command) if traced else self._launcher.run(command)
        compilation.note_run(WHOLE, ran)
        return Outcome(code=ran.code, messages=ran.messages, trace=ran.trace)

    def _run_in_steps(self) -> Outcome | None:
        # The files of nvcc's steps name each other, so this folder has to be the same in every cell.
        unit = [word for word in self._command.argv if word.startswith(UNIT_OPTION)]
        scratch = f"{TEMP}/steps-{digest_of(self._compilation.source, unit or self.output)[:16]}"
        plan, traces = self._plan(scratch)
        if plan is None:
            return None
        if self._context.source_root:
            plan = with_source_root(plan, self._context.source_root)
        with self._context.scratch_locks[scratch]:
            self._launcher.write(f"{scratch}/")
            try:
                runner, code, messages = self._run_plan(plan, scratch)
            except CannotSplitError:
                return None
            finally:
                self._launcher.run(structs.replace(self._command, argv=(f"{PREFIX}/bin/rm", "-rf", scratch)))
        written = set(plan.steps[-1].outputs)
        if code == 0 and plan.dependencies:
            path = posixpath.join(self._command.cwd, plan.dependencies.file)
            headers = _outside(TEMP, combined(runner.preprocessing).opened)
            self._launcher.write(path, dependency_text(plan.dependencies, headers))
            written.add(path)
        trace = combined([*traces, *runner.traces])
        paths = {name for name in runner.inherited if name.startswith("/")}
        trace = structs.replace(
            trace,
            consulted=frozenset(_outside(scratch, trace.consulted | paths)),
            variables=trace.variables | {name.removeprefix("$") for name in runner.inherited - paths},
            written=trace.written | written,
        )
        return Outcome(code=code, messages=messages, trace=trace)

    def _run_plan(self, plan: Plan, scratch: str) -> tuple[StepRunner, int, bytes]:
        if prediction := predict_module_id(plan, self._command.argv):
            self._launcher.write(prediction.source, prediction.text)
            runner = StepRunner(self._compilation, prediction.plan, scratch, self._launcher)
            code, messages = runner.run()
            if not prediction.was_wrong(self._launcher):
                return runner, code, messages
        runner = StepRunner(self._compilation, plan, scratch, self._launcher)
        return runner, *runner.run()

    def _plan(self, scratch: str) -> tuple[Plan | None, list[Trace]]:
        if self._program != "nvcc":
            return plan_host(self._command, scratch), []
        dry_run = dry_run_of(self._command)
        if dry_run is None:
            return None, []
        with self._compilation.slot(QUICK_STEP_PEAK):
            ran = self._launcher.run_traced(dry_run)
        self._compilation.note_run("nvcc --dryrun", ran)
        if ran.code or ran.trace is None:
            return None, []
        return plan_nvcc(self._command, ran.messages, scratch), [ran.trace]

    def _keep(self, cache: StepCache, key: str, trace: Trace, messages: bytes) -> None:
        written = sorted(trace.written)
        lasting = [
            path
            for path, status in zip(written, self._launcher.look(written), strict=True)
            if isinstance(status, FileStatus)
        ]
        source = posixpath.join(self._command.cwd, self._compilation.source)
        # A trace that lacks the source or the object has missed a program, and so cannot be trusted.
        if trace.lists_folders or source not in trace.opened or self.output not in lasting:
            return
        names = [*trace.consulted, *(f"${name}" for name in trace.variables)]
        inputs = self._context.digests.states_since(self._launcher, names, self._command, self._compilation.started_ns)
        if inputs is not None:
            outputs = {path: self._launcher.read(path) or b"" for path in lasting}
            cost = sum(step.cpu_seconds for step in self._compilation.steps)
            cache.keep(key, inputs, outputs, messages, round(cost, 3))


def _outside(folder: str, paths: Iterable[str]) -> list[str]:
    return sorted(path for path in paths if not f"{path}/".startswith(f"{folder}/"))
