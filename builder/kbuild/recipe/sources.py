"""The files that a build may see, chosen by the recipe's globs and never by git."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from kbuild.errors import FailedError, UsageError
from kbuild.model.manifest import RELEASE_PAGE
from kbuild.recipe.declared import BUILD_FILES
from kbuild.recipe.load import Project
from kbuild.recipe.metadata import metadata_files
from kbuild.system.files import copy_hashed, remove_tree, sha256_file

MOST_FILES = 200_000
# Hidden files hold git's and other tools' state, and credentials. The rest are outputs, wherever --out put them.
_ALWAYS_LEFT_OUT = (
    ".*", "__pycache__/", "*.pyc", "*.egg-info/", "*~", "/build/", "/dist/", "*.whl", "*.whl.*", "SHA256SUMS",
    RELEASE_PAGE,
)  # fmt: skip


@dataclass(frozen=True)
class SourceFile:
    sha256: str
    executable: bool


@dataclass(frozen=True)
class Sources:
    folder: Path
    files: Mapping[str, SourceFile]

    @property
    def digest(self) -> str:
        lines = (f"{file.sha256} {'x' if file.executable else '-'} {name}\0" for name, file in self.files.items())
        return hashlib.sha256("".join(lines).encode()).hexdigest()


def scan_sources(project: Project) -> Sources:
    folder, settings = project.folder, project.recipe.project
    included = _spec(project, settings.include, "project.include")
    excluded = _spec(project, (*_ALWAYS_LEFT_OUT, *settings.exclude), "project.exclude")
    # The recipe and lock count as they were resolved, so that a comment in them changes no wheel.
    apart = {project.recipe_path.resolve(), project.lock_path.resolve()}
    packages = tuple(f"{package}/" for package in settings.packages)

    def wanted(name: str) -> bool:
        return (included.match_file(name) or name.startswith(packages)) and folder / name not in apart

    if project.metadata:
        always = metadata_files(project.metadata, folder)
        essential = ["CMakeLists.txt", *(f"{package}__init__.py" for package in packages)]
    else:
        always, essential = [], [name for name in BUILD_FILES if (folder / name).is_file()]
    names = {*_walk(folder, "", excluded, wanted), *_relative(always, folder)}
    for needed in essential:
        if needed not in names:
            cause = (
                "project.include and project.exclude leave out" if (folder / needed).exists() else "the project has no"
            )
            raise UsageError(f"{cause} {needed}", where=folder, fix="`kbuild init DIR` writes an example to follow")
    return Sources(folder, {name: _describe(folder / name) for name in sorted(names)})


def test_files(project: Project) -> dict[str, Path]:
    """By their names in the archive of tests."""
    folder, path = project.folder, project.recipe.tests.path
    if not (folder / path).is_dir():
        return {}
    names = _walk(folder, f"{path}/", GitIgnoreSpec.from_lines(_ALWAYS_LEFT_OUT), lambda _: True)
    return {f"tests/{name.removeprefix(f'{path}/')}": folder / name for name in names}


def matching(project: Project, sources: Sources, pattern: str) -> list[str]:
    """The sources that one gitignore pattern of the recipe selects."""
    return list(map(str, _spec(project, (pattern,), "build.source_sm").match_files(sources.files)))


def mirror(sources: Sources, target: Path) -> None:
    """Make `target` hold exactly these files. Only changed ones are written, so Ninja goes by content."""
    target.mkdir(parents=True, exist_ok=True)
    folders = {parent.as_posix() for name in sources.files for parent in Path(name).parents}
    for parent, subfolders, files in os.walk(target):
        for names, kept in ((subfolders, folders), (files, sources.files)):
            for path in (Path(parent, name) for name in names):
                if path.is_symlink() or path.relative_to(target).as_posix() not in kept:
                    remove_tree(path)
    for name, file in sources.files.items():
        copy = target / name
        if not copy.is_file() or _describe(copy) != file:
            _copy(sources.folder / name, copy, file)


def _copy(original: Path, copy: Path, file: SourceFile) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)
    with copy.open("wb") as target:
        written = copy_hashed(original, target)
    copy.chmod(0o755 if file.executable else 0o644)
    if written != file.sha256:
        raise FailedError("a source changed while the build was starting", where=original, fix="build again")


def _describe(path: Path) -> SourceFile:
    return SourceFile(sha256_file(path), bool(path.stat().st_mode & stat.S_IXUSR))


def _relative(paths: list[Path], folder: Path) -> list[str]:
    return [os.path.relpath(path, folder) for path in paths]


def _spec(project: Project, patterns: tuple[str, ...], key: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(
            pattern.removeprefix(".") if pattern[:2] == "./" else pattern for pattern in patterns
        )
    except ValueError as error:
        raise UsageError(str(error), where=f"{project.recipe_path}: {key}", fix="correct the pattern") from None


def _walk(root: Path, start: str, excluded: GitIgnoreSpec, wanted: Callable[[str], bool]) -> Iterator[str]:
    waiting, seen = [start], 0
    while waiting:
        prefix = waiting.pop()
        for entry in list(os.scandir(root / prefix)):
            name = prefix + entry.name + ("/" if entry.is_dir() else "")
            if excluded.match_file(name):
                continue
            if (seen := seen + 1) > MOST_FILES:
                fix = "list data and third-party folders in project.exclude"
                raise UsageError(f"the project has over {MOST_FILES} files", where=root, fix=fix)
            if entry.is_symlink() and not _followable(root, name, wanted):
                continue
            if entry.is_dir():
                if not any(Path(entry.path, mark).exists() for mark in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")):
                    waiting.append(name)
            elif entry.is_file() and wanted(name):
                if not name.isprintable() or "\\" in name:
                    raise UsageError(f"the file name {name!r} is not plain UTF-8 text", where=root, fix="rename it")
                yield name


def _followable(root: Path, name: str, wanted: Callable[[str], bool]) -> bool:
    """A link out of the project could carry any file of this machine into the sandbox."""
    target = Path(os.path.realpath(root / name))
    loops = (root / name).parent.resolve().is_relative_to(target)
    if target.is_relative_to(root) and target.exists() and not loops:
        return True
    if wanted(name):
        raise UsageError(
            f"the link {name} leads to {target}, which is outside the project, missing, or its own parent",
            where=root,
            fix="copy the files in, or list the link in project.exclude",
        )
    return False
