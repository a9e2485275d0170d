"""Times an existing project's build under kbuild, and its own `setup.py bdist_wheel` beside it.

PROJECT is an unpacked source distribution, which is copied. The project's own build runs in `kbuild shell`, with
kbuild's compiler wrappers passing every command through unchanged. So both use the same compilers, Python and torch.
Usage: python benchmarks/adopting.py PROJECT [--families] [--torch VERSION]
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from builds import ARCH_LISTS, JOBS, KBUILD, empty_cache, timed, without_kbuild


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("--families", action="store_true", help="also time a cold build of all three families")
    parser.add_argument("--torch", default="2.11.0", help="the version of torch to build for")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        project = shutil.copytree(options.project, scratch / "ours")
        timed([KBUILD, "init", f"--torch={options.torch}"], project, {})
        timed([KBUILD, "shell", "--", "true"], project, {})

        def ours(title: str, env: dict[str, str], *args: str) -> list[str]:
            seconds, report = timed([KBUILD, "build", "--json", f"--jobs={JOBS}", *args], project, env)
            cells = json.loads(report)["cells"]
            files = [file["source"] for cell in cells for file in cell["files"] if not file["cached"]]
            print(f"kbuild, {title:32}{seconds:7.1f} s  {len(files)} compiled  {cells[-1]['sha256'][:12]}", flush=True)
            return files

        def edit(path: Path, comment: str) -> None:
            path.write_text(f"{path.read_text()}\n{comment} edited\n")

        def theirs(family: str) -> float:
            return without_kbuild(project, [f"--sm={family}"], "python setup.py bdist_wheel")

        if options.families:
            ours("three families, cold", empty_cache(scratch))
            print(f"setup.py, {'three families, cold':30}{sum(map(theirs, ARCH_LISTS)):7.1f} s", flush=True)
        print(f"setup.py, {'cold':30}{theirs('90'):7.1f} s", flush=True)
        env = empty_cache(scratch)
        host = [file for file in ours("cold", env, "--sm=90") if not file.endswith(".cu")]
        edit(min(project.glob("*/__init__.py")), "#")
        ours("a Python file edited", env, "--sm=90")
        for title in ("a host file edited", "again, precompiling the header", "again, with that header"):
            edit(project / host[0], "//")
            ours(title, env, "--sm=90")


if __name__ == "__main__":
    main()
