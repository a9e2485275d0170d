"""Runs a suite under NVIDIA's compute-sanitizer, and reads what it found."""

import os
import re
import shutil
from pathlib import Path

from kbuild.errors import CannotCheckError, UsageError, suggestion
from kbuild.model.kernels import short_name
from kbuild.model.recipe import SANITIZERS, Sanitizer
from kbuild.model.sandbox import FROM_THE_CURRENT_FOLDER

_PREFIX = "========="
# racecheck only warns of a race within a warp. That counts too, because its threads need not run in lockstep.
_SUMMARY = re.compile(r"ERROR SUMMARY: (\d+) error|RACECHECK SUMMARY: .*\((\d+) errors?, (\d+) warning")
_PLACE = re.compile(r"(?:\bat|Device Frame:) (?P<function>.+?)\+0x[0-9a-f]+(?: in (?P<line>.+?:\d+))?")
_ACCESS = re.compile(r"\b(Read|Write) access (at .+?\+0x[0-9a-f]+.*)")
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
    counts = [int(count) for summary in _SUMMARY.findall(log) for count in summary if count]
    is_unsupported = re.search(rf"(?m)^{_PREFIX} (Error: Device not supported|Internal Sanitizer Error)", log)
    # A run that hung or crashed has failed in any case, and leaves no summary.
    if is_unsupported or not (counts or run_failed):
        raise CannotCheckError(
            f"compute-sanitizer's {tool} did not check the whole run", fix="see its report", output=shown
        )
    if not any(counts):
        return [], ""
    records = re.split(rf"(?m)^{_PREFIX} (?=\S)", log)
    faults = dict.fromkeys(f"{tool}: {_describe(record)}" for record in records if _PLACE.search(record))
    return list(faults) or [f"{tool} found {sum(counts)} errors"], shown


def _describe(record: str) -> str:
    if accesses := _ACCESS.findall(record):
        sides = dict.fromkeys(f"a {kind.lower()} {_place_in(text)}" for kind, text in accesses)
        return f"a race between {' and '.join(sides)}"
    what = record.partition("\n")[0].partition(" at ")[0].removeprefix("Error: ").removesuffix(".")
    return f"{what}, {_place_in(record)}"


def _place_in(text: str) -> str:
    """Name the innermost frame in the project's sources. Other files, such as CUDA's headers, have absolute paths."""
    frames = list(_PLACE.finditer(text))
    frame = next((frame for frame in frames if frame["line"] and not frame["line"].startswith("/")), frames[0])
    line = frame["line"] or "a line that a build with --profile lineinfo would name"
    return f"in {short_name(frame['function'])} at {line}"


def _find_program() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if program is None:
        fix = "install it from the CUDA toolkit or as conda-forge's cuda-sanitizer-api, and put it on PATH"
        raise CannotCheckError("this machine has no compute-sanitizer", fix=fix)
    return program
