"""Sets a wheel up for a run: it chooses the Python, the torch and the GPU, and makes the environment."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from kbuild.bundles.bundle import Bundle
from kbuild.errors import CannotCheckError
from kbuild.host.python import Interpreter
from kbuild.inputs.rootfs import installed_toolchain
from kbuild.inputs.sites import locked_torch
from kbuild.model.events import Listener, Notice
from kbuild.model.gpus import Capability
from kbuild.model.manifest import Manifest
from kbuild.model.receipt import TestedGpu
from kbuild.model.recipe import Sanitizer, SuiteName
from kbuild.model.sandbox import TARGET
from kbuild.system.files import remove_tree
from kbuild.testing.environment import Environment
from kbuild.testing.fit import choose_gpu, choose_python, emulator_for
from kbuild.testing.suite import unpack_tests


class TestOptions(Struct, frozen=True):
    suite: SuiteName
    pythons: tuple[str, ...]
    gpu: Capability | None = None  # None takes the first GPU that fits.
    fresh_torch: bool | None = None  # None borrows torch if one of the Pythons has a fitting one, and else installs it.
    timeout: int | None = None
    sanitizer: Sanitizer | None = None
    pytest_args: tuple[str, ...] = ()  # With any, the run is partial, and leaves no receipt.


class Rig(Struct, frozen=True, kw_only=True):
    manifest: Manifest
    folder: Path
    wheel: Path  # This and the next are copies that were checked against the manifest.
    tests: Path
    python: Interpreter
    locked_torch: Path | None  # This site folder holds the lock's torch, unless the interpreter's own is borrowed.
    gpu: TestedGpu | None
    gpu_variables: dict[str, str]

    def install(self, wheel: Path, notify: Listener) -> tuple[Environment, list[str]]:
        """Make an environment with the tests beside it. Also return the wheel's requirements that are unmet."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        unpack_tests(self.tests, folder)
        environment = Environment(folder / "env", self.python, wheel, self.gpu_variables)
        return environment, environment.provide(self.manifest, self.locked_torch, notify)


def require_fit(manifest: Manifest, options: TestOptions) -> None:
    """Raise CannotCheckError if the wheel is for another GPU, Python or torch than this machine has."""
    if options.suite != "cpu":
        choose_gpu(manifest, options.gpu)
    if options.suite != "cpu" or options.pythons or not emulator_for(manifest):
        choose_python(manifest, options.pythons, options.fresh_torch)


@contextlib.contextmanager
def rig_for(bundle: Bundle, options: TestOptions, notify: Listener) -> Iterator[Rig]:
    manifest = bundle.manifest
    if manifest.tests is None:
        raise CannotCheckError("the wheel was built with no tests", fix=f"add some under {manifest.recipe.tests.path}/")
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="kbuild-test-"))
        stack.callback(remove_tree, folder)
        wheel = bundle.copy(manifest.wheel, folder)
        tests = bundle.copy(manifest.tests, folder)
        pythons = options.pythons
        needs_gpu = options.suite != "cpu"
        if not needs_gpu and not pythons and (toolchain := emulator_for(manifest)):
            notify(Notice(f"the wheel is for {toolchain.cpu}, so its tests run under qemu, which takes minutes"))
            root = stack.enter_context(installed_toolchain(toolchain, notify)).root
            pythons = (f"{root}{TARGET}/bin/python3",)
        python, locked = choose_python(manifest, pythons, options.fresh_torch)
        gpu, variables = choose_gpu(manifest, options.gpu) if needs_gpu else (None, {"CUDA_VISIBLE_DEVICES": ""})
        yield Rig(
            manifest=manifest,
            folder=folder,
            wheel=wheel,
            tests=tests,
            python=python,
            locked_torch=stack.enter_context(locked_torch(locked, python, notify)) if locked else None,
            gpu=gpu,
            gpu_variables=variables,
        )
