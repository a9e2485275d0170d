"""What git knows about the sources. It goes in the manifest, and never into a wheel."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import structs

from kbuild.model.events import Listener, Notice
from kbuild.model.manifest import Source
from kbuild.recipe.load import Project
from kbuild.recipe.sources import Sources
from kbuild.system.process import Command, Finished, run


def _git(folder: Path, *args: str | Path, variables: dict[str, str] | None = None) -> Finished:
    # In a git hook these variables name the hook's repository, which need not be the project's.
    env = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    return run(
        Command(
            ["git", "--no-optional-locks", "--literal-pathspecs", *args],
            env | {"LC_ALL": "C", **(variables or {})},
            folder,
        )
    )


def describe_source(project: Project, sources: Sources, others: Iterable[Path], notify: Listener) -> Source:
    """Dirty means that the commit alone would not give these sources, `others`, recipe and lock."""
    files = {name: file.sha256 for name, file in sources.files.items()}
    plain = Source(
        commit=None,
        dirty=False,
        digest=sources.digest,
        recipe_file=os.path.relpath(project.recipe_path.resolve(), project.folder),
        lock_file=os.path.relpath(project.lock_path.resolve(), project.folder),
        files=files,
    )
    head = _git(project.folder, "rev-parse", "--show-toplevel", "--verify", "HEAD")
    if not head.ok:
        if "dubious ownership" in head.stderr:
            notify(Notice("git distrusts this checkout (see safe.directory), so no commit is recorded", warning=True))
        # A checkout that has no commit, or cannot be read, is not known to be clean.
        return structs.replace(
            plain, dirty=any((up / ".git").exists() for up in (project.folder, *project.folder.parents))
        )
    top_line, commit = head.stdout.removesuffix("\n").rsplit("\n", 1)
    top = Path(top_line)
    settings = [path.resolve() for path in (project.recipe_path, project.lock_path) if path.exists()]
    scope = [project.folder, *(path for path in settings if path.is_relative_to(top))]
    changed = _git(top, "status", "--porcelain", "--untracked-files=no", "--", *scope)
    tracked = set(_git(top, "ls-files", "-z", "--recurse-submodules", "--", *scope).stdout.split("\0"))
    inputs = [*(project.folder / name for name in files), *others, *settings]
    untracked = any(os.path.relpath(os.path.realpath(path), top) not in tracked for path in inputs)
    return structs.replace(
        plain,
        commit=commit,
        dirty=untracked or not changed.ok or bool(changed.stdout),
        subdirectory=project.folder.relative_to(top).as_posix(),
    )


def nearest_version(folder: Path) -> str | None:
    """The version in the latest tag."""
    found = re.search(r"[0-9]+(\.[0-9]+)+", _git(folder, "describe", "--tags", "--abbrev=0").stdout)
    return found[0] if found else None


def export_commit(repository: Path, commit: str, subdirectory: str, target: Path) -> bool:
    """Write one folder of a commit, with its submodules. False where the repository lacks the commit."""
    found = _git(repository, "rev-parse", "--show-toplevel")
    top, tree = (Path(found.stdout.removesuffix("\n")), f"{commit}:{'' if subdirectory == '.' else subdirectory}")
    target.mkdir(parents=True, exist_ok=True)
    # Through an index of its own. `git archive` would leave out the export-ignore files.
    index = {"GIT_INDEX_FILE": str(target.with_name(f".{target.name}.index"))}
    steps = (("read-tree", tree), ("checkout-index", "--all", f"--prefix={target}/"))
    if not found.ok or not all(_git(top, *step, variables=index).ok for step in steps):
        return False
    for line in _git(top, "ls-files", "--stage", "-z", variables=index).stdout.split("\0"):
        if line.startswith("160000 "):
            name = line.partition("\t")[2]
            export_commit(
                top / subdirectory / name if (top / subdirectory / name).is_dir() else top,
                line.split()[1],
                ".",
                target / name,
            )
    return True
