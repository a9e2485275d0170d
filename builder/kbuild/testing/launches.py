"""Checks that CUDA works in a test's environment, and observes which kernels run there."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from kbuild import shipped
from kbuild.errors import CannotCheckError
from kbuild.model.receipt import TestedGpu
from kbuild.shipped.run_cuda_probe import KERNEL as PROBE_KERNEL
from kbuild.system.process import Command, Finished, run
from kbuild.testing.environment import Environment

_MODULE = "_kbuild_launch_observer"
# The observer knows the records of these two versions. NVIDIA's Python packages put them in these folders.
_CUPTI_LIBRARIES = {"libcupti.so.13": "nvidia/cu13/lib", "libcupti.so.12": "nvidia/cuda_cupti/lib"}
_NO_CUPTI = "CUPTI was not found. The package nvidia-cuda-cupti has it"
_PROBE_SECONDS = 120


class Launches(Struct, frozen=True):
    """What the processes of one suite did on the GPU."""

    symbols: frozenset[str]
    made_context: bool  # This is recorded only where launches could not be observed.
    not_observed: str  # This says why they could not be, or is empty.


def require_cuda(environment: Environment, gpu: TestedGpu) -> None:
    """The driver lists GPUs on which CUDA does not work, as after an upgrade without a reboot."""
    result = _probe(environment)
    if not result.ok:
        cause = "it gave no answer" if result.timed_out else result.tail(1) or f"its exit code was {result.code}"
        raise CannotCheckError(
            f"the driver lists {gpu.name}, but CUDA does not work: {cause}",
            fix="repair the driver or the container's access to the GPU, or test on another machine",
        )


def _probe(environment: Environment) -> Finished:
    argv: list[str | Path] = [environment.python, "-I", shipped.FOLDER / "run_cuda_probe.py"]
    return run(Command(argv, environment.variables), timeout=_PROBE_SECONDS)


class LaunchLog:
    """Making one starts the observer in every Python process of the environment, and checks that CUDA works."""

    def __init__(self, environment: Environment, gpu: TestedGpu, *, unobserved: str) -> None:
        """`unobserved` is the reason not to look at launches, if there is one."""
        self._environment = environment
        self._path = environment.folder.parent / "launches"
        shutil.copyfile(shipped.FOLDER / "launch_observer.py", environment.site / f"{_MODULE}.py")
        (environment.site / f"{_MODULE}.pth").write_text(f"import {_MODULE}; {_MODULE}.install()\n")
        self._not_observed = unobserved or self._try_cupti()
        if self._not_observed:
            self._configure(None)
            require_cuda(environment, gpu)
        self._path.write_bytes(b"")

    def read(self) -> Launches:
        return Launches(frozenset(self._values("kernel")), bool(self._values("context")), self._not_observed)

    def _values(self, kind: str) -> list[str]:
        lines = (line.partition(" ") for line in self._path.read_text(errors="replace").splitlines())
        return [value for word, _, value in lines if word == kind]

    def _configure(self, cupti: Path | None) -> None:
        self._path.write_bytes(b"")
        settings = {"cupti": cupti and str(cupti), "log": str(self._path)}
        (self._environment.site / f"{_MODULE}.json").write_text(json.dumps(settings))

    def _try_cupti(self) -> str:
        """Trust CUPTI only once it has seen a known kernel. Return why it cannot be used, or nothing if it can."""
        cupti = next(filter(Path.is_file, self._cupti_paths()), None)
        if cupti is None:
            return _NO_CUPTI
        self._configure(cupti)
        result = _probe(self._environment)
        if result.ok and PROBE_KERNEL in self._values("kernel"):
            return ""
        errors = self._values("error")
        return f"CUPTI gave {errors[0]}" if errors else f"{cupti.name} did not see a kernel that was launched to try it"

    def _cupti_paths(self) -> Iterator[Path]:
        """A process can have only one CUPTI, so that of the environment's own framework comes first."""
        for site in (self._environment.site, *map(Path, self._environment.base.path)):
            yield from (site / folder / name for name, folder in _CUPTI_LIBRARIES.items())
        toolkit = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
        folders = [
            *os.environ.get("LD_LIBRARY_PATH", "").split(":"),
            f"{toolkit}/lib64",
            f"{toolkit}/extras/CUPTI/lib64",
        ]
        for folder in filter(None, folders):
            yield from (Path(folder, name).absolute() for name in _CUPTI_LIBRARIES)
