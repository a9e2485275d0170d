"""Runs a suite under NVIDIA's compute-sanitizer, and reads what it found."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

from kbuild.errors import CannotCheckError, UsageError, suggestion
from kbuild.model.kernels import short_name
from kbuild.model.recipe import SANITIZERS, Sanitizer
from kbuild.model.sandbox import FROM_THE_CURRENT_FOLDER

_PREFIX = "========="
_SUMMARY = re.compile(r"(?:ERROR SUMMARY: (\d+) error|RACECHECK SUMMARY: .*\((\d+) error)")
_PLACE = re.compile(r"\bat (?P<function>.+?)\+0x[0-9a-f]+(?: in (?P<line>.+?:\d+))?")
_MOST_LINES = 80
# A framework's pool hands out parts of large blocks, within which no access is out of bounds or uninitialised.
# CUDA's own pool tells the sanitizer of each tensor, and unlike having no pool it lets graphs be captured.
_ALLOCATORS = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


def sanitizer_named(name: str) -> Sanitizer:
    for tool in SANITIZERS:
        if tool == name.lower():
            return tool
    raise UsageError(f"there is no sanitizer '{name}'", where="--sanitize", fix=suggestion(name, SANITIZERS))


class SanitizedRun:
    def __init__(self, tool: Sanitizer, folder: Path) -> None:
        self._tool = tool
        self._folder = folder
        self.variables = {name: value for name, value in _ALLOCATORS.items() if name not in os.environ}
        # A framework makes calls that it expects to fail, and so do tests of errors.
        options = ["--report-api-errors=no", "--target-processes=all", "--show-backtrace=device", "--strip-paths=no"]
        self.command = [_find_program(), f"--tool={tool}", *options, f"--log-file={folder}/sanitizer.log"]

    def findings(self, *, run_failed: bool) -> tuple[list[str], str]:
        """Return a sentence for each faulty place, and the start of the sanitizer's own report."""
        path = self._folder / "sanitizer.log"
        return read_report(self._tool, path.read_text(errors="replace") if path.exists() else "", run_failed=run_failed)


def read_report(tool: str, log: str, *, run_failed: bool) -> tuple[list[str], str]:
    log = log.replace(f"{FROM_THE_CURRENT_FOLDER}/", "")
    shown = "\n".join(log.splitlines()[:_MOST_LINES])
    counts = [int(plain or race) for plain, race in _SUMMARY.findall(log)]
    is_unsupported = re.search(rf"(?m)^{_PREFIX} (Error: Device not supported|Internal Sanitizer Error)", log)
    # A run that hung or crashed has failed in any case, and leaves no summary.
    if is_unsupported or not (counts or run_failed):
        raise CannotCheckError(
            f"compute-sanitizer's {tool} did not check the whole run", fix="see its report", output=shown
        )
    if not any(counts):
        return [], ""
    faults: Counter[str] = Counter()
    for record in re.split(rf"(?m)^{_PREFIX} (?=\S)", log):
        if place := _PLACE.search(record):
            what = record.partition("\n")[0].partition(" at ")[0].removeprefix("Error: ")
            where = (
                f"at {place['line']}" if place["line"] else "at a line that a build with --profile lineinfo would name"
            )
            faults[f"{tool}: {what}, in {short_name(place['function'])} {where}"] += 1
    return list(faults) or [f"{tool} found {sum(counts)} errors"], shown


def _find_program() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if program is None:
        fix = "install it from the CUDA toolkit or as conda-forge's cuda-sanitizer-api, and put it on PATH"
        raise CannotCheckError("this machine has no compute-sanitizer", fix=fix)
    return program
