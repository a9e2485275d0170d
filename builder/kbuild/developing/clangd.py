"""Writes compile_commands.json for clangd, which knows neither nvcc's options nor the sandbox's paths."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbuild.inputs.rootfs import triple_of
from kbuild.model import sandbox as paths
from kbuild.recipe.sources import COMPILE_COMMANDS
from kbuild.system.files import write_atomic
from kbuild.workspace.launches import Compile
from kbuild.workspace.workspace import Workspace

_FOLDER_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
_NVCC_SPELLINGS = {
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--std": "-std",
}
_KEPT = (*_FOLDER_OPTIONS, "-include", "-D", "-U", "-std")
_FOR_ANOTHER_TOOL = re.compile(r"-X\w+|--(compiler|ptxas|linker)-options")
_MEANINGFUL_TO_A_PARSER = re.compile(r"-f(openmp|no-rtti|no-exceptions)|-m(avx|sse|fma|f16c)\w*|-O\d")
# clang's own wrapper for CUDA includes these. The first is not in CUDA 13, and the second is cuRAND's.
_HEADERS_THAT_CLANG_EXPECTS = ("texture_fetch_functions.h", "curand_mtgp32_kernel.h")
_MOST_LINKS = 8


class _Paths:
    """Finds the place on this machine of a path of the sandbox."""

    def __init__(self, workspace: Workspace) -> None:
        self._root = workspace.job.project.root
        self._copy = workspace.folder / "src"
        mounts = {workspace.path(mount.guest): mount.host for mount in workspace.sandbox.mounts}
        if workspace.job.hermetic:
            mounts[""] = workspace.tools.runner.prefix().parents[1]
        self._mounts = sorted(mounts.items(), reverse=True)

    def file(self, guest: str) -> Path:
        return self.places(guest)[0]

    def places(self, guest: str) -> list[Path]:
        """The user's own folder comes first. Its copy also has what the lock or the build put among the sources."""
        path = self._followed(guest)
        if path.is_relative_to(self._copy) and (own := self._root / path.relative_to(self._copy)).exists():
            return [own, path]
        return [path]

    def folders(self, guest: str) -> list[Path]:
        """A folder of links into the sandbox stands for the folders that they lead into."""
        places = self.places(guest)
        links = [path for path in places[-1].glob("*") if path.is_symlink() and not path.exists()]
        parents = [self._followed(f"{guest}/{link.name}").parent for link in sorted(links)]
        return list(dict.fromkeys([*places, *parents]))

    def _followed(self, guest: str) -> Path:
        for _ in range(_MOST_LINKS):
            guest = posixpath.normpath(guest)
            top, host = next(
                ((top, host) for top, host in self._mounts if f"{guest}/".startswith(f"{top}/")), ("", Path("/"))
            )
            parts = guest.removeprefix(top).split("/")[1:]
            linked = next((end for end in range(1, len(parts) + 1) if host.joinpath(*parts[:end]).is_symlink()), None)
            if linked is None:
                return host.joinpath(*parts)
            target = str(host.joinpath(*parts[:linked]).readlink())
            guest = posixpath.join(top or "/", *parts[: linked - 1], target, *parts[linked:])
        return Path(guest)


def write_compile_commands(workspace: Workspace, compiles: Sequence[Compile]) -> Path:
    finder = _Paths(workspace)
    common, for_cuda = _toolchain_options(workspace)
    folder = workspace.job.project.root
    entries: dict[Path, dict[str, object]] = {}
    folders: dict[str, list[Path]] = {}
    for command in compiles:
        source = finder.file(posixpath.join(command.cwd, command.source))
        arguments = ["clang" if source.suffix == ".c" else "clang++", *common]
        for option, value in _parser_options(command.argv):
            guest = posixpath.join(command.cwd, value)
            if option in _FOLDER_OPTIONS:
                if guest not in folders:
                    folders[guest] = finder.folders(guest)
                arguments += [word for path in folders[guest] for word in (option, str(path))]
            elif option == "-include":
                arguments += [option, str(finder.file(guest)) if finder.file(guest).exists() else value]
            else:
                arguments.append(f"{option}={value}" if option == "-std" else option + value)
        if command.argv[0].endswith("nvcc"):
            arguments += for_cuda
        # The last source of a name wins in clangd too. Only files that the user can open need an entry.
        if source.exists():
            entries[source] = {
                "directory": str(folder),
                "file": str(source),
                "arguments": [*arguments, "-c", str(source)],
            }
    path = folder / COMPILE_COMMANDS
    text = json.dumps(list(entries.values()), indent=2).encode() + b"\n"
    if not path.is_file() or path.read_bytes() != text:  # clangd reads every file again when this one is touched.
        write_atomic(path, text)
    return path


def _parser_options(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the options that change how a file is parsed, each with its value."""
    words = iter(argv[1:])
    for word in words:
        name, equals, value = word.partition("=")
        name = _NVCC_SPELLINGS.get(name, name)
        if _FOR_ANOTHER_TOOL.fullmatch(name):
            if not equals:
                next(words, "")
        elif name in _KEPT:
            yield name, value if equals else next(words, "")
        elif word.startswith(("-I", "-D", "-U")):
            yield word[:2], word[2:]
        elif word.startswith("-isystem"):
            yield "-isystem", word.removeprefix("-isystem")
        elif _MEANINGFUL_TO_A_PARSER.fullmatch(word):
            yield word, ""


def _toolchain_options(workspace: Workspace) -> tuple[list[str], list[str]]:
    """Return the options that lead clang to the compiler's own headers, and those that it needs for CUDA."""
    common = []
    if cuda := workspace.tools.host_cuda:
        include = cuda.home / "include"
    else:
        prefix = workspace.tools.runner.prefix()
        triple = triple_of(workspace.job.cell.cpu)
        include = prefix / paths.CUDA_TARGETS[workspace.job.cell.cpu] / "include"
        common = [f"--target={triple}", f"--sysroot={prefix / triple / 'sysroot'}", "-nostdinc++"]
        for library in prefix.glob(f"lib/gcc/{triple}/*/include/c++"):
            common += ["-isystem", str(library), "-isystem", str(library / triple)]
    # clang accepts a CUDA folder only if it has these parts.
    home = workspace.folder / "clangd"
    for name in ("bin", "lib64", "nvvm/libdevice", "missing"):
        (home / name).mkdir(parents=True, exist_ok=True)
    (home / "include").unlink(missing_ok=True)
    (home / "include").symlink_to(include)
    for name in _HEADERS_THAT_CLANG_EXPECTS:
        if not (home / "missing" / name).exists():
            (home / "missing" / name).touch()
    for_cuda = ["-x", "cuda", f"--cuda-path={home}", "--cuda-host-only", "-nocudalib", "--no-cuda-version-check"]
    for_cuda += ["-Wno-unknown-cuda-version", "-isystem", str(include / "cccl"), "-idirafter", str(home / "missing")]
    return common, for_cuda
