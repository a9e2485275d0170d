"""Draws the README's pictures from real runs on the kernel library: `python docs/pictures.py`.

The fleet's picture shows the receipts that lie in dist/.
"""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).parent
# Rich's own frame loads a font from the web.
FRAME = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>text {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace; }} {styles}</style>
<defs>{lines}</defs>{chrome}<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g></svg>
"""


def draw(name: str, command: str, variables: dict[str, str]) -> None:
    argv, env = [sys.executable, "-m", *shlex.split(command)], os.environ | variables | {"FORCE_COLOR": "1"}
    output = subprocess.run(argv, cwd=DOCS.parent, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    text = Text.assemble((f"$ {command}\n", "bold"), Text.from_ansi(output.rstrip()))
    console = Console(record=True, file=io.StringIO(), width=max(map(len, text.plain.splitlines())))
    console.print(text)
    (DOCS / name).write_text(console.export_svg(title="", code_format=FRAME, unique_id="t"))


if __name__ == "__main__":
    draw("build.svg", "kbuild build", {"KBUILD_NO_CACHE": "1"})
    options = '--fleet recipes/fleet.toml --untested "Only Hopper is at hand." --dry-run'
    release = f"kbuild release --set-version 0.2.0 {options}"
    draw("fleet.svg", release, {"KBUILD_STORE": "/srv/wheels"})
