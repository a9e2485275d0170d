"""Times a matrix of 3 Pythons, 2 torches and 2 families of a setup.py project, beside `pip wheel` with ccache.

PROJECT is an unpacked source distribution, which is copied. The peer builds its cells one after another in kbuild's
sandbox, so both sides use the same compilers, Pythons and torches. The machine must be otherwise idle.
Usage: python benchmarks/matrix.py PROJECT [--peer-pythons 1] [--only kbuild|peer]
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from builds import KBUILD, empty_cache, timed, without_kbuild

PYTHONS = ["3.12", "3.11", "3.13"]
TORCHES = ["2.11.0", "2.12.0"]
FAMILIES = ["80", "90"]
RECIPE = f"""schema_version = 1
[matrix]
sm = {FAMILIES}
cuda = "13.0"
torch = {TORCHES}
python = {PYTHONS}
[build]
backend = "pep517"
abi = "classic"
headers = ["ccache"]
requires = ["pip"]
"""
# ccache keeps its files in the folder that all the project's cells share. It is given the real compilers, since
# kbuild's wrappers are written afresh for each cell.
PIP_WHEEL = """mkdir /tmp/ccache; ln -s /opt/kbuild/bin/ccache /tmp/ccache/c++
export PATH=/tmp/ccache:$PATH CCACHE_PATH=/opt/kbuild/bin CCACHE_DIR=/kbuild/objects/ccache
export CXX=c++ PYTORCH_NVCC="ccache /opt/kbuild/bin/nvcc"
python -m pip wheel --no-build-isolation --no-deps --wheel-dir /tmp/wheels ."""


def busy_seconds() -> float:
    """The CPU time of the whole machine. That of a sandbox's processes is not passed on to their parent."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def reported(title: str, scale: float = 1.0) -> Iterator[None]:
    started = time.monotonic()
    busy = busy_seconds()
    yield
    print(f"{title}: {scale * (time.monotonic() - started):.0f} s, and {scale * (busy_seconds() - busy):.0f} s of CPU")


def options_of(pythons: list[str]) -> list[list[str]]:
    cells = itertools.product(pythons, TORCHES, FAMILIES)
    return [[f"--python-version={python}", f"--torch={torch}", f"--sm={sm}"] for python, torch, sm in cells]


def ours(project: Path) -> None:
    with reported("kbuild"):
        cells = json.loads(timed([KBUILD, "build", "--json"], project, {})[1])["cells"]
    steps = [step for cell in cells for file in cell["files"] for step in file["steps"]]
    cached = sum(step["cpu_seconds"] for step in steps if step["cache"])
    print(f"  {len(cells)} wheels, with steps worth {cached:.0f} s of CPU from the cache")


def peer(project: Path, pythons: int) -> None:
    with reported(f"pip wheel with ccache, scaled up from {pythons} of the Pythons", len(PYTHONS) / pythons):
        for cell in options_of(PYTHONS[:pythons]):
            print(f"  {' '.join(cell)}: {without_kbuild(project, cell, PIP_WHEEL):.0f} s", flush=True)
    statistics = ["env", "CCACHE_DIR=/kbuild/objects/ccache", "ccache", "--show-stats"]
    print(timed([KBUILD, "shell", "--", *statistics], project, {})[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--peer-pythons", type=int, choices=(1, 2, 3), default=1, help="how many the peer builds for")
    parser.add_argument("--only", choices=("kbuild", "peer"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        project = Path(name, "project")
        shutil.copytree(options.project, project, ignore=shutil.ignore_patterns("kbuild.*", ".kbuild", "dist"))
        (project / "kbuild.toml").write_text(RECIPE)
        os.environ.update(empty_cache(Path(name)))
        for cell in options_of(PYTHONS)[:: len(FAMILIES)]:  # This downloads everything before any clock starts.
            timed([KBUILD, "shell", *cell, "--", "true"], project, {})
        if options.only != "peer":
            ours(project)
        if options.only != "kbuild":
            peer(project, options.peer_pythons)


if __name__ == "__main__":
    main()
