"""Test: install a wheel in a throwaway environment, run a suite on a GPU, and write a receipt."""

import contextlib
import os
import shutil
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

from msgspec import Struct
from packaging.specifiers import SpecifierSet

from kbuild.errors import CannotCheckError, FailedError, UsageError, suggestion
from kbuild.formats import documents
from kbuild.host.gpus import capability_text, host_gpus
from kbuild.host.python import Interpreter, find_interpreter
from kbuild.model import gpus
from kbuild.model.arch import ptx_runs_on, sass_runs_on, sm_name
from kbuild.model.events import Listener, Notice, Progress, ignore
from kbuild.model.lock import LockedTorch
from kbuild.model.manifest import Artifact, Manifest
from kbuild.model.receipt import RECEIPT_VERSION, Receipt, TestedGpu
from kbuild.model.recipe import DEFAULT_SUITES, Suite, SuiteName
from kbuild.model.versions import major
from kbuild.stages.testing.environment import Environment
from kbuild.stages.testing.suite import Outcome, run_suite, unpack_tests
from kbuild.stages.wheels import TRAVEL, manifest_beside
from kbuild.system.files import remove_tree, sha256_file, write_atomic
from kbuild.toolchain.sites import locked_torch
from kbuild.version import __version__


class TestReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    receipt: Receipt
    receipt_path: str
    output: str  # The end of pytest's.


def test(
    wheel: str | os.PathLike[str],
    *,
    suite: str = "smoke",
    python: str | os.PathLike[str] | None = None,
    fresh_torch: bool = False,
    timeout: int | None = None,
    notify: Listener = ignore,
) -> TestReport:
    """Test a wheel that kbuild built. Raises CannotCheckError, and writes no receipt, where nothing could be run."""
    started, path = time.monotonic(), Path(wheel).absolute()
    name = _suite_name(suite)
    manifest = manifest_beside(path, notify)
    if manifest.tests is None:
        raise CannotCheckError("the wheel was built with no tests", fix=f"add some under {manifest.recipe.tests.path}/")
    interpreter = find_interpreter(python)
    _check_python(manifest, interpreter)
    settings = manifest.recipe.tests.suites.get(name, Suite())

    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="kbuild-test-"))
        stack.callback(remove_tree, folder)
        # Copies are hashed and then used, so the receipt names the very bytes that ran.
        copy = _checked_copy(path, manifest.wheel, folder)
        unpack_tests(_checked_copy(path.with_name(manifest.tests.file), manifest.tests, folder), folder)
        gpu, variables = (None, {"CUDA_VISIBLE_DEVICES": ""}) if name == "cpu" else _choose_gpu(manifest)
        locked = _torch_to_install(manifest, interpreter, fresh_torch)
        torch_site = stack.enter_context(locked_torch(locked, interpreter, notify)) if locked else None

        environment = Environment(folder / "env", interpreter)
        environment.install(copy)
        unmet = environment.provide(manifest, torch_site, notify)
        torch = find_interpreter(environment.python).torch
        ready = time.monotonic()
        notify(
            Notice(f"environment ready in {ready - started:.1f} s, with torch {torch.version if torch else 'missing'}")
        )
        outcome = (
            Outcome(unmet)
            if unmet
            else run_suite(
                folder,
                environment,
                manifest,
                DEFAULT_SUITES[name][0] if settings.args is None else settings.args,
                timeout=timeout or settings.timeout or DEFAULT_SUITES[name][1],
                variables=variables,
                on_line=lambda line: notify(Progress(f"{name} suite", line.strip()[:100])),
            )
        )
        notify(Progress(f"{name} suite", finished=True))

    if not outcome.problems and not outcome.counts.passed:
        raise CannotCheckError(
            f"no test of the {name} suite ran ({outcome.counts.skipped} skipped)",
            fix=f"mark tests with @pytest.mark.{name}, or see why they skip",
            output=outcome.output,
        )
    receipt = Receipt(
        schema_version=RECEIPT_VERSION,
        wheel=manifest.wheel,
        tests_sha256=manifest.tests.sha256,
        suite=name,
        verdict="fail" if outcome.problems else "pass",
        qualifies=gpu is not None and not outcome.problems,
        problems=tuple(outcome.problems),
        counts=outcome.counts,
        gpu=gpu,
        python=interpreter.version,
        torch=torch.version if torch else "",
        torch_source="locked" if locked else "borrowed",
        kbuild_version=__version__,
        finished_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        setup_seconds=round(ready - started, 2),
        test_seconds=round(time.monotonic() - ready, 2),
    )
    write_atomic(path.with_name(receipt.file_name), documents.encode(receipt))
    return TestReport(receipt=receipt, receipt_path=str(path.with_name(receipt.file_name)), output=outcome.output)


def _suite_name(suite: str) -> SuiteName:
    for name in DEFAULT_SUITES:
        if name == suite.lower():
            return name
    raise UsageError(f"there is no suite '{suite}'", fix=suggestion(suite, DEFAULT_SUITES))


def _checked_copy(path: Path, artifact: Artifact, folder: Path) -> Path:
    if not path.is_file():
        raise UsageError(f"there is no {path.name}", where=path.parent, fix=TRAVEL)
    copy = Path(shutil.copyfile(path, folder / artifact.file))
    if sha256_file(copy) != artifact.sha256 or path.name != artifact.file:
        raise FailedError(
            f"{path.name} is not the file that the manifest describes", fix=f"{TRAVEL}, all from one build"
        )
    return copy


def _check_python(manifest: Manifest, python: Interpreter) -> None:
    wanted = manifest.python
    if python.cpu != manifest.platform.cpu:
        raise CannotCheckError(
            f"the wheel is for {manifest.platform.cpu}, not {python.cpu}", fix="test it on such a machine"
        )
    exact = wanted.version is None or (wanted.version == python.short_version and not python.free_threaded)
    if not exact or not SpecifierSet(wanted.requires).contains(python.version):
        raise CannotCheckError(
            f"the wheel needs Python {wanted.version or wanted.requires}, and {python.executable} is {python.version}",
            fix="name another interpreter with --python PATH",
        )


def _choose_gpu(manifest: Manifest) -> tuple[TestedGpu, dict[str, str]]:
    """The first kind of visible GPU that the wheel fits, and the variables that hide the others."""
    host, code = host_gpus(), manifest.gpu
    if not host.visible:
        raise CannotCheckError(
            "no GPU is visible on this machine", fix="run this on a GPU host. Only --suite cpu needs none"
        )
    fitting = [gpu for gpu in host.visible if any(sass_runs_on(arch, gpu.capability) for arch in code.sass)]
    fitting += [gpu for gpu in host.visible if any(ptx_runs_on(arch, gpu.capability) for arch in code.ptx)]
    if not fitting:
        found = ", ".join(sorted({f"{gpu.name} ({sm_name(gpu.capability)})" for gpu in host.visible}))
        raise CannotCheckError(
            f"the wheel holds {', '.join(f'sm_{arch}' for arch in code.sass)}, and this machine has {found}",
            fix="test it on a GPU that it fits, or build for this one with `kbuild build --sm auto`",
        )
    floor = gpus.DRIVER_FOR_CUDA_MAJOR.get(major(manifest.cell.cuda), 0)
    if host.driver and major(host.driver) < floor:
        message = f"CUDA {manifest.cell.cuda} needs driver {floor} or later, and this machine has {host.driver}"
        raise CannotCheckError(message, fix="upgrade the driver, or test on another machine")
    chosen = [gpu for gpu in host.visible if gpu.capability == fitting[0].capability]
    hide = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in chosen)} if len(chosen) < len(host.visible) else {}
    return TestedGpu(name=chosen[0].name, capability=capability_text(chosen[0]), driver=host.driver), hide


def _torch_to_install(manifest: Manifest, python: Interpreter, fresh: bool) -> LockedTorch | None:
    """None where the interpreter's own torch is borrowed."""
    own, cuda, lock = python.torch, manifest.cell.cuda, manifest.toolchain.lock
    locked = lock.torch if lock and major(lock.torch.built_for) == major(cuda) else None
    wanted = f"the wheel needs torch{manifest.torch.requires} for CUDA {major(cuda)}"
    fix = "name an interpreter that has it with --python PATH"
    if own is None or fresh:
        if locked is None:
            raise CannotCheckError(f"{wanted}, and its build locked no such torch", fix=fix)
        return locked
    if major(own.cuda or "0") != major(cuda) or not SpecifierSet(manifest.torch.requires).contains(
        own.version, prereleases=True
    ):
        raise CannotCheckError(
            f"{wanted}, and {python.executable} has {own.version}",
            fix=fix + (", or use --fresh-torch" if locked else ""),
        )
    return None
