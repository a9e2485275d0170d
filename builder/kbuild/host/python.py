"""Another interpreter and its packages, learnt without importing any of them."""

import os
import re
import shutil
import sys
from pathlib import Path

import msgspec
from msgspec import Struct
from packaging.markers import default_environment

from kbuild import shipped
from kbuild.errors import UsageError
from kbuild.model.torch import TorchBuild, torch_build
from kbuild.system.process import Command, run


class Interpreter(Struct, frozen=True, kw_only=True):
    executable: str
    version: str
    implementation: str
    free_threaded: bool
    cpu: str
    include: str
    path: tuple[str, ...]

    @property
    def short_version(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def markers(self) -> dict[str, str]:
        ours = {name: str(value) for name, value in default_environment().items()}
        return ours | {
            "python_version": self.short_version,
            "python_full_version": self.version,
            "implementation_version": self.version,
            "implementation_name": self.implementation,
        }

    @property
    def torch_folder(self) -> Path | None:
        folders = (Path(entry, "torch") for entry in self.path)
        return next((folder for folder in folders if (folder / "version.py").is_file()), None)

    @property
    def torch(self) -> TorchBuild | None:
        folder = self.torch_folder
        return torch_build((folder / "version.py").read_text()) if folder else None


def find_interpreter(given: str | os.PathLike[str] | None) -> Interpreter:
    """`given` is a program or an environment's folder. The default is kbuild's own interpreter, or the
    `python3` on PATH where only that has torch, as when kbuild lives in a tool environment."""
    if given is None:
        own = _probe(sys.executable)
        other = None if own.torch_folder else shutil.which("python3")
        try:
            return found if other and (found := _probe(other)).torch_folder else own
        except UsageError:
            return own
    path = Path(given).expanduser()
    program = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(given))  # noqa: PTH111
    if program is None:
        raise UsageError(f"no Python at {given}", fix="give an interpreter, or an environment's folder")
    return _probe(str(Path(program).absolute()))


def _probe(program: str) -> Interpreter:
    # Not isolated: a torch in the user's site or on PYTHONPATH counts.
    result = run(Command([program, shipped.FOLDER / "probe.py"]), timeout=60)
    line = re.search(r"^\{.*\}$", result.stdout, re.M)
    if not result.ok or line is None:
        raise UsageError(f"{program} is not a working Python 3", fix="give another", output=result.tail())
    return msgspec.json.decode(line[0], type=Interpreter)
