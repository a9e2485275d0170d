"""Finds the files that a build may see. The recipe's globs choose them, and git has no say."""

import hashlib
import os
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from kbuild.errors import FailedError, UsageError
from kbuild.model.manifest import RELEASE_PAGE
from kbuild.recipe.project import Project
from kbuild.system.files import copy_hashed, remove_tree, sha256_file

MOST_FILES = 200_000
COMPILE_COMMANDS = "compile_commands.json"
# Hidden files hold credentials and the state of git and other tools. The rest are outputs, wherever --out put them.
_ALWAYS_LEFT_OUT = (
    ".*", "__pycache__/", "*.pyc", "*.egg-info/", "*~", "/build/", "/dist/", "*.whl", "*.whl.*", "SHA256SUMS",
    RELEASE_PAGE, COMPILE_COMMANDS,
)  # fmt: skip
# A folder that holds one of these is a virtual environment, a conda environment or a cache.
NOT_SOURCES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
# The files of a local third-party folder that CMake asks for by name go into a folder of that name below this one.
LOCAL_SOURCES = ".kbuild-sources/"


@dataclass(frozen=True)
class SourceFile:
    sha256: str
    executable: bool


@dataclass(frozen=True)
class Sources:
    folder: Path
    files: Mapping[str, SourceFile]
    elsewhere: Mapping[str, Path] = field(default_factory=dict)  # The paths of the files that are not in the folder.

    @property
    def digest(self) -> str:
        lines = (f"{file.sha256} {'x' if file.executable else '-'} {name}\0" for name, file in self.files.items())
        return hashlib.sha256("".join(lines).encode()).hexdigest()

    def path(self, name: str) -> Path:
        return self.elsewhere.get(name) or self.folder / name

    def with_tree(self, at: str, tree: "Sources", keep: Callable[[str], bool] = lambda _: True) -> "Sources":
        """Put another tree into the folder `at`, in place of whatever is there."""
        files = {name: file for name, file in self.files.items() if not f"{name}/".startswith(f"{at}/")}
        added = {f"{at}/{name}": name for name in tree.files if keep(f"{at}/{name}")}
        files |= {name: tree.files[own] for name, own in added.items()}
        elsewhere = {**self.elsewhere, **{name: tree.path(own) for name, own in added.items()}}
        return Sources(self.folder, dict(sorted(files.items())), elsewhere)


def scan_sources(project: Project) -> Sources:
    root = project.root
    prefix = project.prefix
    included = _patterns(project, project.recipe.project.include, "project.include")
    packages = tuple(f"{prefix}{package}/" for package in project.recipe.project.packages)
    # The recipe and the lock count as they were resolved, so that a comment in them changes no wheel.
    recipe_and_lock = {project.recipe_path.resolve(), project.lock_path.resolve()}

    def is_wanted(name: str) -> bool:
        return (included.match_file(name) or name.startswith(packages)) and root / name not in recipe_and_lock

    names = set(_walk(root, "", exclusions(project), is_wanted))
    names.update(prefix + name for name in project.declared.metadata_files)
    for name in project.declared.essential_files:
        if prefix + name not in names:
            exists = (project.folder / name).exists()
            cause = "project.include and project.exclude leave out" if exists else "the project has no"
            fix = "`kbuild init DIR` writes an example to follow"
            raise UsageError(f"{cause} {prefix}{name}", where=root, fix=fix)
    sources = describe_files(root, names)
    for name, source in project.recipe.sources.items():
        if source.path is not None:
            sources = sources.with_tree(source.at or LOCAL_SOURCES + name, _local_tree(project, name))
    return sources


def watched_paths(project: Project) -> list[Path]:
    """Every file and folder whose change could change the sources. It is quicker to list them than to hash them."""
    trees = [(project.root, exclusions(project))]
    for source in project.recipe.sources.values():
        if source.path is not None:
            trees.append((project.folder / source.path, GitIgnoreSpec.from_lines(_ALWAYS_LEFT_OUT)))
    found = []
    for top, excluded in trees:
        for parent, folders, files in os.walk(top):
            prefix = "" if parent == str(top) else f"{Path(parent).relative_to(top)}/"
            if prefix and not set(NOT_SOURCES).isdisjoint([*folders, *files]):
                folders.clear()
                continue
            folders[:] = [name for name in folders if not excluded.match_file(f"{prefix}{name}/")]
            found += [Path(parent), *(Path(parent, name) for name in files if not excluded.match_file(prefix + name))]
    return found


def exclusions(project: Project) -> GitIgnoreSpec:
    outputs = (f"/{project.prefix}build/", f"/{project.prefix}dist/")
    return _patterns(project, (*_ALWAYS_LEFT_OUT, *outputs, *project.recipe.project.exclude), "project.exclude")


def may_see_folder(project: Project, folder: str) -> bool:
    """Whether the recipe's globs would let the build see a file in this folder, which may be empty."""
    include = project.recipe.project.include
    is_named = any(pattern.lstrip("./").startswith(f"{folder}/") for pattern in include)
    is_included = is_named or _patterns(project, include, "project.include").match_file(f"{folder}/file")
    return is_included and not exclusions(project).match_file(f"{folder}/")


def describe_files(folder: Path, names: Iterable[str]) -> Sources:
    return Sources(folder, {name: _describe(folder / name) for name in sorted(names)})


def is_within(name: str, paths: Sequence[str]) -> bool:
    """Whether a file is among the `paths` of a third-party source. If there are none, every file is."""
    return not paths or any(f"{name}/".startswith(f"{path}/") for path in paths)


def _local_tree(project: Project, name: str) -> Sources:
    source = project.recipe.sources[name]
    folder = (project.folder / str(source.path) / (source.subdirectory or "")).resolve()
    for path in (".", *source.paths):
        if not (folder / path).exists():
            where = f"{project.recipe_path}: sources.{name}"
            raise UsageError(f"there is no {folder / path}", where=where, fix="give a path from the recipe's folder")
    left_out = GitIgnoreSpec.from_lines(_ALWAYS_LEFT_OUT)
    return describe_files(folder, _walk(folder, "", left_out, lambda file: is_within(file, source.paths)))


def test_files(project: Project) -> dict[str, Path]:
    """The project's tests, by their names in the archive that lies beside the wheel."""
    prefix = f"{project.recipe.tests.path}/"
    if not (project.folder / prefix).is_dir():
        return {}
    names = _walk(project.folder, prefix, GitIgnoreSpec.from_lines(_ALWAYS_LEFT_OUT), lambda _: True)
    return {f"tests/{name.removeprefix(prefix)}": project.folder / name for name in names}


def matching(project: Project, sources: Sources, pattern: str) -> list[str]:
    """The sources that one pattern of build.source_sm selects."""
    return list(map(str, _patterns(project, (pattern,), "build.source_sm").match_files(sources.files)))


def mirror(sources: Sources, target: Path) -> None:
    """Make `target` hold exactly these files. Only changed files are written, so Ninja rebuilds by content."""
    target.mkdir(parents=True, exist_ok=True)
    folders = {parent.as_posix() for name in sources.files for parent in Path(name).parents}
    for parent, subfolders, files in os.walk(target):
        _remove_strays(target, [Path(parent, name) for name in subfolders], folders)
        _remove_strays(target, [Path(parent, name) for name in files], sources.files)
    for name, file in sources.files.items():
        copy = target / name
        if not copy.is_file() or _describe(copy) != file:
            _copy(sources.path(name), copy, file)


def _remove_strays(root: Path, paths: list[Path], kept: Container[str]) -> None:
    for path in paths:
        if path.is_symlink() or path.relative_to(root).as_posix() not in kept:
            remove_tree(path)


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


def _patterns(project: Project, patterns: tuple[str, ...], key: str) -> GitIgnoreSpec:
    # People write ./kernels for what gitignore spells /kernels.
    lines = [pattern[1:] if pattern.startswith("./") else pattern for pattern in patterns]
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise UsageError(str(error), where=f"{project.recipe_path}: {key}", fix="correct the pattern") from None


def _walk(root: Path, start: str, excluded: GitIgnoreSpec, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    folders = [start]
    count = 0
    while folders:
        prefix = folders.pop()
        for entry in list(os.scandir(root / prefix)):
            name = prefix + entry.name + ("/" if entry.is_dir() else "")
            if excluded.match_file(name):
                continue
            count += 1
            if count > MOST_FILES:
                fix = "list data and third-party folders in project.exclude"
                raise UsageError(f"the project has over {MOST_FILES} files", where=root, fix=fix)
            if entry.is_symlink() and not _may_follow(root, name, is_wanted):
                continue
            if entry.is_dir() and not any(Path(entry.path, mark).exists() for mark in NOT_SOURCES):
                folders.append(name)
            elif entry.is_file() and is_wanted(name):
                if not name.isprintable() or "\\" in name:
                    raise UsageError(f"the file name {name!r} is not plain UTF-8 text", where=root, fix="rename it")
                yield name


def _may_follow(root: Path, name: str, is_wanted: Callable[[str], bool]) -> bool:
    """A link that leads out of the project could carry any file of this machine into the sandbox."""
    target = Path(os.path.realpath(root / name))
    loops = (root / name).parent.resolve().is_relative_to(target)
    if target.is_relative_to(root) and target.exists() and not loops:
        return True
    if is_wanted(name):
        raise UsageError(
            f"the link {name} leads to {target}, which is outside the project, missing, or its own parent",
            where=root,
            fix="copy the files in, or list the link in project.exclude",
        )
    return False
