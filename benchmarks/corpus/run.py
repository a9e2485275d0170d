"""Fetches public libraries, and builds, verifies and imports each one with no edit to its sources.

A corpus is a folder with a `libraries.toml`, which says where each library comes from, and with one subfolder for each
library, which holds our recipe and lock. A build.toml project is also exported, and loaded through `kernels`.
The exit code is 1 if any library fails.
Usage: python benchmarks/corpus/run.py [NAME...] [--corpus FOLDER] [--work FOLDER] [--sm 90] [--jobs N]
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kbuild.errors import FailedError, KbuildError
from kbuild.host.gpus import host_gpus
from kbuild.inputs.index import http_settings, uv_offline, uv_online
from kbuild.inputs.pylock import Index
from kbuild.inputs.rootfs import installed_toolchain
from kbuild.inputs.sources.archives import fetch_archive
from kbuild.model.events import ignore
from kbuild.model.sandbox import PREFIX
from kbuild.recipe.lockfile import read_lock
from kbuild.system import cache

_INDEX = Index("x86_64", "13.0")
_KBUILD = (sys.executable, "-m", "kbuild")
_LOAD_EXPORT = "import kernels, pathlib; kernels.get_local_kernel(pathlib.Path('exported'))"


class Library(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    sdist: str = ""  # A requirement for one version, whose source distribution has this sha256.
    sha256: str = ""
    git: str = ""  # Otherwise, a repository and a commit.
    commit: str = ""
    skip: tuple[str, ...] = ()  # Folders of the repository that are large, and that the build does not need.
    only: tuple[str, ...] = ()  # If the repository holds many libraries, the folders that this one needs.
    folder: str = "."  # The folder of the sources that our recipe and lock go into.
    imports: str  # The modules to import, including those that load the compiled code.
    import_needs_gpu: bool = False


def fetch(library: Library, folder: Path) -> None:
    """Fill `folder` only once the whole source is there, so that an interrupted run can be repeated."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        tree = Path(scratch, "tree")
        tree.mkdir()
        if library.sdist:
            _, ((_, url, _),) = _INDEX.files(library.sdist, sdist=True)
            fetch_archive(url, f"sha256={library.sha256}", tree, settings=http_settings(url, _INDEX.cuda))
        else:
            kept = [f"/{name}/" for name in library.only] or ["/*"]
            kept += [f"!/{name}/" for name in library.skip]
            run(["git", "clone", "--quiet", "--filter=blob:none", "--no-checkout", library.git, "."], tree)
            run(["git", "sparse-checkout", "set", "--no-cone", *kept], tree)
            run(["git", "checkout", "--quiet", library.commit], tree)
        tree.rename(folder)


def run(argv: list[Any], folder: Path) -> str:
    done = subprocess.run(argv, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise FailedError(f"`{' '.join(map(str, argv))}` exited with {done.returncode}")
    return done.stdout


@contextlib.contextmanager
def locked_python(project: Path) -> Iterator[str]:
    """A lock has no Python if its wheel serves them all and its build runs none. This one then stands in."""
    toolchain = next((locked for locked in read_lock(project / "kbuild.lock").toolchains if locked.python), None)
    if toolchain is None:
        yield sys.executable
        return
    with installed_toolchain(toolchain, ignore) as installed:
        yield f"{installed.root}{PREFIX}/bin/python"


def import_wheel(library: Library, project: Path, cell: dict[str, Any]) -> None:
    """Install the wheel with its requirements into a new environment of the lock's Python, and import it there."""
    manifest = json.loads(Path(cell["manifest"]).read_text())
    built = manifest["cell"]
    is_hub_kernel = manifest["recipe"]["build"]["backend"] == "kernels"
    wanted = [cell["path"]]
    if built["torch"]:  # A wheel on the stable ABI would otherwise get the newest torch.
        wanted.append(f"torch=={built['torch']}")
    if is_hub_kernel:
        wanted.append("kernels")
    with locked_python(project) as base, tempfile.TemporaryDirectory(dir=project.parent) as env:
        result = uv_offline("venv", "--no-project", f"--python={base}", env)
        if result.ok:
            result = uv_online(["pip", "install", f"--python={env}/bin/python", *wanted], built["cuda"])
        if not result.ok:
            raise FailedError(f"{cell['wheel']} cannot be installed", output=result.tail())
        run([f"{env}/bin/python", "-I", "-c", f"import {library.imports}"], Path(env))
        if is_hub_kernel:
            run([*_KBUILD, "export", cell["path"], "--out=exported"], Path(env))
            run([f"{env}/bin/python", "-I", "-c", _LOAD_EXPORT], Path(env))


def check(name: str, library: Library, options: argparse.Namespace) -> str:
    """Return the library's row of the table."""
    sources = options.work / name
    if not sources.exists():
        fetch(library, sources)
    project = sources / library.folder
    for file in [path.name for path in (options.corpus / name).glob("*.*")]:
        shutil.copy(options.corpus / name / file, project)
    jobs = [f"--jobs={options.jobs}"] if options.jobs else []
    (cell,) = json.loads(run([*_KBUILD, "build", "--locked", "--json", f"--sm={options.sm}", *jobs], project))["cells"]
    run([*_KBUILD, "verify", cell["path"]], project)
    imported = "needs a GPU"
    if not library.import_needs_gpu or host_gpus().visible:
        import_wheel(library, project, cell)
        imported = "yes"
    compiled = [file for file in cell["files"] if not file["cached"]]
    cpu_seconds = sum(file["cpu_seconds"] for file in compiled)
    columns = [name, len(compiled), f"{cell['seconds']:.0f} s", f"{cpu_seconds:.0f} s", f"{cell['size'] / 1e6:.1f} MB"]
    return f"| {' | '.join(map(str, columns))} | {imported} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the default is every library")
    parser.add_argument("--corpus", type=Path, default=Path(__file__).parent)
    parser.add_argument("--work", type=Path, default=cache.entry_path("projects", "corpus"), help="where to build")
    parser.add_argument("--sm", default="90")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    libraries = msgspec.toml.decode((options.corpus / "libraries.toml").read_bytes(), type=dict[str, Library])
    if unknown := set(options.names) - libraries.keys():
        parser.error(f"the corpus has no {min(unknown)}. It has {', '.join(libraries)}")
    options.work = options.work.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    print(
        "| Library | Files compiled | Wall time | Compilers' CPU time | Wheel | Imported |\n|---|---|---|---|---|---|"
    )
    failed = False
    for name in options.names or libraries:
        try:
            print(check(name, libraries[name], options), flush=True)
        except KbuildError as error:
            print(f"{error.output}\n{name} failed: {error.message}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
