"""Keeps what CMake finds out about the compilers, which is most of the time that it takes to configure a small project.

CMake probes the compilers in `project()`. kbuild configures a stand-in that holds only the project's opening commands,
and starts the real build folder from the result, as if the rest of the project had been added in an edit.
"""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from kbuild.model import sandbox as paths
from kbuild.system import cache
from kbuild.system.files import remove_tree
from kbuild.workspace.fingerprint import digest_of, this_kbuild
from kbuild.workspace.workspace import Workspace

_NAME = "kbuild_probe"
_GAP = r"(?:\s|#(?!\[)[^\n]*\n)*"
_LITERAL = r"[^$()#]*"
_OPENING = re.compile(
    rf"{_GAP}cmake_minimum_required\s*\((?P<version>{_LITERAL})\){_GAP}project\s*\(\s*[\w.+-]+(?P<rest>{_LITERAL})\)"
    rf"(?P<kbuild>{_GAP}include\s*\(\s*Kbuild\s*\))?",
    re.IGNORECASE,
)
# These entries of CMakeCache.txt, with their comments, would tie the folder to the stand-in.
_ABOUT_THE_STAND_IN = re.compile(rf"(?m)^(//.*\n)*(CMAKE_HOME_DIRECTORY|CMAKE_PROJECT_\w+|{_NAME}_\w+):.*\n")


class _ProbeFailedError(Exception):
    pass


def stand_in_for(cmake_lists: str) -> str | None:
    """Return the stand-in's CMakeLists.txt, or None if the project does something that could change the probes."""
    opening = _OPENING.match(cmake_lists)
    if opening is None:
        return None
    text = f"cmake_minimum_required({opening['version']})\nproject({_NAME}{opening['rest']})\n"
    if opening["kbuild"]:  # These are the commands of Kbuild.cmake that run a compiler.
        text += "cmake_policy(VERSION 3.25...4.1)\nenable_language(CXX CUDA)\nfind_package(CUDAToolkit REQUIRED)\n"
    return text


def start_from_probes(workspace: Workspace, options: Sequence[str], cmake_lists: Path) -> None:
    """Fill the empty CMake folder with the probes' results. `options` is the project's command without its folders."""
    job = workspace.job
    stand_in = stand_in_for(cmake_lists.read_text(errors="replace"))
    # A variable or a define of CMake's own may name a file of the project, such as a toolchain file.
    is_steered = job.recipe.build.env or any(name.startswith(("CMAKE_", "CUDA")) for name in job.recipe.build.defines)
    if stand_in is None or is_steered or not job.hermetic:
        return
    options = [option for option in options if not option.startswith(("-DKBUILD_", "-DCMAKE_PROJECT_INCLUDE:"))]
    key = digest_of(this_kbuild().digest, workspace.tools.id, options, stand_in)[:24]
    target = workspace.build_folder / "cmake"

    def probe(folder: Path) -> None:
        _probe(workspace, options, stand_in)
        shutil.copytree(target, folder, dirs_exist_ok=True)

    try:
        # The stand-in is configured with no cache too, so that the project always starts from the same state.
        if not workspace.session.use_cache:
            _probe(workspace, options, stand_in)
            return
        with cache.filled("probes", key, probe, workspace.session.notify) as folder:
            shutil.copytree(folder, target, dirs_exist_ok=True)
    except _ProbeFailedError:
        remove_tree(target)  # Configuring the project itself then shows the error, with the project's own lines.


def _probe(workspace: Workspace, options: Sequence[str], stand_in: str) -> None:
    workspace.put_tool("probe/CMakeLists.txt", stand_in.encode())
    folders = ["-S", f"{workspace.path(paths.TOOLS)}/probe", "-B", f"{workspace.path(paths.BUILD)}/cmake"]
    if not workspace.run([*options, *folders]).ok:
        raise _ProbeFailedError
    folder = workspace.build_folder / "cmake"
    settings = folder / "CMakeCache.txt"
    settings.write_text(_ABOUT_THE_STAND_IN.sub("", settings.read_text()))
    # These are the programs that were compiled. CMake has already written down what it learned from them.
    for path in (*folder.glob("CMakeFiles/*/CompilerId*"), *folder.glob("CMakeFiles/*/*.bin")):
        remove_tree(path)
