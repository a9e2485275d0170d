"""Build times of an existing project under kbuild, beside its own `setup.py bdist_wheel`.

PROJECT is an unpacked source distribution, which is copied. --python names an interpreter with torch, setuptools
and Ninja for the project's own build, which also needs CUDA_HOME and a C++ compiler on this machine.
Usage: python benchmarks/adopting.py PROJECT --python PATH
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from builds import ARCH_LISTS, JOBS, KBUILD, empty_cache, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("--python", required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        project = shutil.copytree(options.project, scratch / "ours")
        timed([KBUILD, "init"], project, {})
        timed([KBUILD, "shell", "--", "true"], project, {})

        def ours(title: str, env: dict[str, str], *args: str) -> list[str]:
            seconds, report = timed([KBUILD, "build", "--json", f"--jobs={JOBS}", *args], project, env)
            cells = json.loads(report)["cells"]
            files = [file["source"] for cell in cells for file in cell["files"] if not file["cached"]]
            print(f"kbuild, {title:32}{seconds:7.1f} s  {len(files)} compiled  {cells[-1]['sha256'][:12]}", flush=True)
            return files

        def edit(path: Path, comment: str) -> None:
            path.write_text(f"{path.read_text()}\n{comment} edited\n")

        ours("three families, cold", empty_cache(scratch))
        env = empty_cache(scratch)
        host = [file for file in ours("cold", env, "--sm=90") if not file.endswith(".cu")]
        edit(min(project.glob("*/__init__.py")), "#")
        ours("a Python file edited", env, "--sm=90")
        for title in ("a host file edited", "again, precompiling the header", "again, with that header"):
            edit(project / host[0], "//")
            ours(title, env, "--sm=90")
        ours("the same with no cache", env, "--sm=90", "--no-cache")
        for family, archs in ARCH_LISTS.items():
            theirs = shutil.copytree(options.project, scratch / family)
            variables = {"TORCH_CUDA_ARCH_LIST": archs, "MAX_JOBS": str(JOBS)}
            seconds, _ = timed([options.python, "setup.py", "bdist_wheel"], theirs, variables)
            print(f"setup.py, {archs:30}{seconds:7.1f} s", flush=True)


if __name__ == "__main__":
    main()
