"""The steps after linking: stripping each binary, giving it a build id, and editing where it looks for libraries."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kbuild.binary.library import read_library_file
from kbuild.errors import FailedError
from kbuild.model import sandbox as paths
from kbuild.model.binaries import Library
from kbuild.system.files import remove_tree, sha256_file
from kbuild.workspace.workspace import Workspace

# The linker writes this where the build id will be, until the stripped file has a hash.
BUILD_ID_MARK = hashlib.sha256(b"kbuild build id").digest()[:20]


def staged_files(workspace: Workspace) -> dict[str, Path]:
    """The files that the build put into build/stage, by their names in the wheel."""
    stage = workspace.build_folder / "stage"
    found = sorted(path for path in stage.rglob("*") if path.is_symlink() or not path.is_dir())
    if not found:
        raise FailedError("the build installed nothing", fix="add a library with kbuild_add_extension, or install() it")
    return {path.relative_to(stage).as_posix(): _within(path, workspace.build_folder) for path in found}


def binaries_among(files: Mapping[str, Path], cpu: str) -> dict[str, Library]:
    """The shared libraries and programs for this CPU, by their names."""
    binaries = {}
    for name, path in files.items():
        with path.open("rb") as file:
            library = read_library_file(path) if file.read(4) == b"\x7fELF" else None
        if library and library.loadable and library.machine == cpu:
            binaries[name] = library
    return binaries


def strip_binaries(workspace: Workspace, files: Iterable[Path]) -> dict[str, Path]:
    """Strip the binaries among these files. Returns the files of symbols that were kept, by their archive names."""
    build = workspace.build_folder
    keep_symbols = workspace.session.keep_symbols
    binaries = sorted(map(Path, binaries_among({str(path): path for path in files}, workspace.job.cell.cpu)))
    remove_tree(build / "symbols")
    (build / "symbols").mkdir()
    script = [workspace.tools.runner.tool("bash"), f"{workspace.path(paths.TOOLS)}/strip.sh"]
    names = [os.path.relpath(path, build.resolve()) for path in binaries]
    how = "--strip-all" if workspace.job.cell.profile != "debug" else ""
    result = workspace.run([*script, "symbols" if keep_symbols else "", how, *names])
    if not result.ok:
        raise FailedError("the binaries could not be stripped", fix="see the message above", output=result.tail())
    symbols = {}
    for index, path in enumerate(binaries):
        build_id = sha256_file(path)[: 2 * len(BUILD_ID_MARK)]
        _set_build_id(path, build_id)
        if keep_symbols:
            saved = _within(build / "symbols" / f"{index}.debug", build)
            _set_build_id(saved, build_id)
            # gdb looks for this path under its debug-file-directory.
            symbols[f".build-id/{build_id[:2]}/{build_id[2:]}.debug"] = saved
    return symbols


def set_search_paths(workspace: Workspace, library: Path, folders: Sequence[str]) -> None:
    """This must come after stripping, because strip damages a file that patchelf has edited."""
    edit = ["--force-rpath", "--set-rpath", ":".join(folders)] if folders else ["--remove-rpath"]
    name = os.path.relpath(library, workspace.build_folder.resolve())
    result = workspace.run([workspace.tools.runner.tool("patchelf"), *edit, name])
    if not result.ok:
        message = f"the search paths of {library.name} cannot be set"
        raise FailedError(message, fix="see patchelf's message above", output=result.tail())


def _within(path: Path, build: Path) -> Path:
    """A link that the build planted must not make kbuild read a file that the sandbox could not."""
    real = path.resolve()
    if not real.is_relative_to(build.resolve()) or not real.is_file():
        raise FailedError(
            f"the build installed {path.name}, which is not a file of its own",
            fix="a wheel cannot hold links to other places: install the file itself",
        )
    return real


def _set_build_id(path: Path, build_id: str) -> None:
    with path.open("r+b") as file:
        offset = file.read(1 << 16).find(BUILD_ID_MARK)
        if offset >= 0:
            file.seek(offset)
            file.write(bytes.fromhex(build_id))
