"""Times `kbuild develop` in the `init` project, with nothing changed and after an edit of its kernel.

The peer is the same compile and link, run by Ninja inside kbuild's sandbox with no launcher.
Usage: python benchmarks/develop.py [--rounds 5]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from builds import KBUILD, bare_configure, edit, show, timed

KERNEL = "kernels/scale_add.cu"


def bare_edit(project: Path, configured: str) -> float:
    prepare = f"{bare_configure(configured)} && ninja -C bare && find bare -name scale_add.cu.o -delete"
    script = f"TIMEFORMAT=%R; {{ {prepare}; }} >/dev/null 2>&1; {{ time ninja -C bare >/dev/null; }} 2>&1"
    return float(timed([KBUILD, "shell", "--sm", "90", "--", "bash", "-ec", script], project, {})[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        project, env = Path(name, "demo"), Path(name, "env")
        timed([KBUILD, "init", project], Path(name), {})
        timed([sys.executable, "-m", "venv", "--without-pip", env], project, {})
        develop = [KBUILD, "develop", "--sm", "90", "--python", env / "bin/python"]
        timed(develop, project, {})
        configured = next(project.glob(".kbuild/*sm90*/build.log")).read_text()

        def measure() -> dict[str, float]:
            edit(project / KERNEL)
            return {"one edit": timed(develop, project, {})[0], "unchanged": timed(develop, project, {})[0]}

        show("kbuild develop, init project", measure, options.rounds)
        # This comes last, because after `kbuild shell` the next build has to configure again.
        show("Ninja alone", lambda: {"nvcc and the linker": bare_edit(project, configured)}, options.rounds)


if __name__ == "__main__":
    main()
