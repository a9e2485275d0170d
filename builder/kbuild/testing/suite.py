"""Runs one suite under pytest, and works out what happened from the events that it recorded."""

import itertools
import json
import re
import signal
import tarfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from msgspec import Struct, structs

from kbuild import shipped
from kbuild.errors import FailedError
from kbuild.model.events import Listener, Progress
from kbuild.model.manifest import Manifest
from kbuild.model.receipt import Counts
from kbuild.model.recipe import DEFAULT_SUITES, Sanitizer, Suite, SuiteName, suite_args
from kbuild.system.process import Command, Finished, run
from kbuild.testing.environment import Environment
from kbuild.testing.sanitizer import SanitizedRun

_NO_TESTS_COLLECTED = 5
_SLOWDOWN = 10  # An emulator or a sanitizer gets this many times as long.
_TAKE_A_PATH = ("--ignore", "--ignore-glob", "--deselect")


class Outcome(Struct, frozen=True):
    problems: list[str]
    counts: Counts = Counts()
    output: str = ""
    timings: dict[str, float] = {}  # Each benchmark that passed has its median time here, in seconds.


def unpack_tests(archive: Path, folder: Path) -> None:
    """Accept only plain files, because `build` writes nothing else."""
    with tarfile.open(archive) as tests:
        for member in tests:
            parts = PurePosixPath(member.name).parts
            source = member.isfile() and tests.extractfile(member)
            if not source or parts[:1] != ("tests",) or ".." in parts:
                raise FailedError(f"the tests' archive holds {member.name}", where=archive, fix="build the wheel again")
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read())
            target.chmod(0o755 if member.mode & 0o100 else 0o644)


def run_suite(
    venv: Environment,
    manifest: Manifest,
    suite: SuiteName,
    notify: Listener,
    *,
    timeout: int | None = None,
    sanitizer: Sanitizer | None = None,
    pytest_args: Sequence[str] = (),
) -> Outcome:
    tests = manifest.recipe.tests
    usual_timeout = tests.suites.get(suite, Suite()).timeout or DEFAULT_SUITES[suite][1]
    timeout = timeout or usual_timeout * (_SLOWDOWN if venv.is_emulated or sanitizer else 1)
    args = list(suite_args(tests, suite))
    if tests.benchmarks.path:
        args.append(f"--ignore={venv.tests / tests.benchmarks.path}")
    # The user names tests as they lie in the project, and pytest runs beside their copy.
    in_project = re.compile(rf"(?:^|(?<==))(?:\./)?{re.escape(tests.path)}(?=/|$)")
    own_args = [in_project.sub(f"../{venv.tests.name}", word) for word in pytest_args]
    selecting = [word for before, word in itertools.pairwise(["", *pytest_args]) if before not in _TAKE_A_PATH]
    target = None if any(map(in_project.match, selecting)) else "."
    task = f"{suite} suite"

    def show(line: str) -> None:
        notify(Progress(task, line.strip()[:100]))

    checker = SanitizedRun(sanitizer, venv.folder.parent) if sanitizer else None
    outcome = run_pytest(venv, manifest, [*args, *own_args], target, timeout, show, checker)
    notify(Progress(task, finished=True))
    return _with_findings(outcome, checker) if checker else outcome


def _with_findings(outcome: Outcome, checker: SanitizedRun) -> Outcome:
    """What the sanitizer found comes first, because it is the cause of the tests that fail after it."""
    problems, report = checker.findings(run_failed=bool(outcome.problems))
    return structs.replace(outcome, problems=[*problems, *outcome.problems], output=report or outcome.output)


def run_pytest(
    venv: Environment,
    manifest: Manifest,
    args: list[str],
    target: str | None,
    timeout: int,
    on_line: Callable[[str], None],
    checker: SanitizedRun | None = None,
) -> Outcome:
    """Run the tests under `target`, which is a path within the tests that were unpacked beside the environment."""
    folder = venv.folder.parent
    tests = venv.tests
    (folder / "empty").mkdir(exist_ok=True)
    (folder / "events").write_text("")
    # The file is named outright, so that pytest takes no configuration from the folders above.
    (tests / "pytest.ini").touch()
    # These paths are relative, because pytest takes `[`, `::` and `$` in the folders above for syntax of its own.
    relative = Path("..", tests.name)
    settings = [
        "-c",
        relative / "pytest.ini",
        "--rootdir",
        relative,
        "--confcutdir",
        relative,
        "-p",
        "no:cacheprovider",
    ]
    request = {
        "events": folder / "events",
        "site": venv.site,
        "preload": ["torch"] if manifest.torch else [],  # A bare extension module needs torch's libraries loaded.
        "imports": manifest.package.imports,
        "hub_kernel": manifest.package.imports[0] if manifest.recipe.build.backend == "kernels" else None,
        "hashes": {member.path: member.sha256 for member in manifest.members},
        "libraries": [library.member for library in manifest.libraries],
        "args": [*settings, "-ra", "--color=no", *args, *([relative / target] if target else [])],
    }
    (folder / "request.json").write_text(json.dumps(request, default=str))
    argv: list[str | Path] = [venv.python, "-I", "-u", "-X", "faulthandler", shipped.FOLDER / "run_suite.py"]
    variables = venv.variables
    if checker:
        argv = [*checker.command, *argv]
        variables = variables | checker.variables
    command = Command([*argv, folder / "request.json"], variables, folder / "empty")
    return _outcome(run(command, timeout=timeout, on_line=on_line), folder / "events", timeout)


def _outcome(result: Finished, path: Path, timeout: int) -> Outcome:
    events = [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]
    tally = Counter(event for event, _ in events)
    counts = Counts(passed=tally["passed"], failed=tally["failed"], errors=tally["errors"], skipped=tally["skipped"])
    problems = [text for event, text in events if event == "problem"]
    problems += [f"{text} failed" for event, text in events if event in ("failed", "errors")]
    last = next((text for event, text in reversed(events) if event == "started"), "start-up")
    selected = sum(int(text) for event, text in events if event == "selected")
    when = "after the last test" if tally["finished"] else f"in {last}"
    if result.timed_out:
        problems.append(f"the suite hung {when}, and was killed after {timeout} s")
    elif result.code < 0:
        problems.append(f"the suite crashed {when}: {signal.strsignal(-result.code)}")
    elif not tally["finished"]:
        problems.append(f"the process ended {when}, with exit code {result.code}, before the suite did")
    elif not problems and tally["ended"] < selected:
        problems.append(f"the suite stopped in {last}, after {tally['ended']} of {selected} tests")
    elif not problems and result.code not in (0, _NO_TESTS_COLLECTED):
        problems.append(f"pytest ended with exit code {result.code}")
    timings = dict(json.loads(text) for event, text in events if event == "timed")
    return Outcome(problems, counts, result.tail(150), timings)
