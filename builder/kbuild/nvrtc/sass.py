"""Disassembles a cubin, and puts each source line before the instructions that came from it."""

import functools
import re
import tempfile
from pathlib import Path

from kbuild.binary.demangle import demangle
from kbuild.errors import CannotCheckError
from kbuild.nvrtc.compiler import INSTALL, Unit, package_folders
from kbuild.system.process import Command, run

_FUNCTION = re.compile(r"\.text\.(\S+):")
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(.*?) *;")
_LABEL = re.compile(r"(\.L_\w+|\$\S+):")


def annotated_sass(cubin: bytes, unit: Unit) -> str:
    """The cubin must have been compiled with line information."""

    @functools.cache
    def lines_of(file: str) -> list[str]:
        if Path(file).name == Path(unit.name).name and not Path(file).is_file():  # TileLang's source is in no file.
            return unit.source.splitlines()
        return Path(file).read_text(errors="replace").splitlines() if Path(file).is_file() else []

    disassembly = _disassemble(cubin).splitlines()
    symbols = [found[1] for found in map(_FUNCTION.fullmatch, disassembly) if found]
    names = dict(zip(symbols, demangle(symbols), strict=True))
    listing = []
    for line in disassembly:
        if found := _FUNCTION.fullmatch(line):
            listing += ["", f"{names[found[1]]}:"]
        elif found := _PLACE.match(line):
            text = "".join(lines_of(found[1])[int(found[2]) - 1 : int(found[2])]).strip()
            listing.append(f"  // {Path(found[1]).name}:{found[2]}  {text}".rstrip())
        elif found := _INSTRUCTION.match(line):
            listing.append(f"    {found[1]}  {found[2]}")
        elif _LABEL.fullmatch(line):
            listing.append(f"  {line}")
    return "\n".join(listing).strip() + "\n"


def _disassemble(cubin: bytes) -> str:
    programs = [folder / "cu13/bin/nvdisasm" for folder in package_folders("nvidia")]
    program = next(filter(Path.is_file, programs), None)
    if program is None:
        raise CannotCheckError("showing SASS needs nvdisasm, which is not installed", fix=INSTALL)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        result = run(Command([program, "--print-code", "--print-line-info", file.name]))
    if not result.ok:
        raise CannotCheckError("nvdisasm cannot read the cubin", fix=INSTALL, output=result.tail(3))
    return result.stdout
