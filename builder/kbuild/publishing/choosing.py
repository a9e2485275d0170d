"""Chooses what to publish from a folder, where the wheels of earlier versions and of other profiles pile up."""

from pathlib import Path

from packaging.version import Version

from kbuild.bundles.bundle import Bundle
from kbuild.errors import UsageError
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.findings import some
from kbuild.model.forms import Paths, as_list
from kbuild.wheel.opening import wheel_paths


def wheels_to_publish(wheels: Paths, notify: Listener) -> list[Path]:
    """A wheel that is named is always taken. A folder gives each project's release builds of its highest version."""
    chosen = []
    for path in map(Path, as_list(wheels)):
        found = wheel_paths(path)
        chosen += _from_folder(path, found, notify) if path.is_dir() else found
    return chosen or wheel_paths(wheels)


def _from_folder(folder: Path, paths: list[Path], notify: Listener) -> list[Path]:
    by_project: dict[str, list[tuple[Version, Path]]] = {}
    for path in paths:
        manifest = Bundle.open(path, ignore).manifest
        if manifest.cell.profile == "release":
            by_project.setdefault(path.name.partition("-")[0], []).append((Version(manifest.base_version), path))
    if not by_project:
        raise UsageError(f"{folder} has no release build", fix="name the wheels themselves to publish another profile")
    chosen = []
    for name, versions in by_project.items():
        highest = max(version for version, _ in versions)
        chosen += [path for version, path in versions if version == highest]
        _refuse_doubt(name, versions, highest)
    if others := [path.name for path in paths if path not in chosen]:
        text = f"these are of an older version or another profile, so they are published only if named: {some(others)}"
        notify(Notice(text, warning=True))
    return sorted(chosen)


def _refuse_doubt(name: str, versions: list[tuple[Version, Path]], highest: Version) -> None:
    """After a fix to an older branch, the highest version is the one that was left over."""
    latest, path = max(versions, key=lambda pair: (pair[1].stat().st_mtime, pair[0]))
    if latest != highest:
        message = f"{path.parent} has {name} {highest}, but {latest} was written there later"
        raise UsageError(message, fix=f"name the wheels that you mean, such as {path.parent}/{name}-{latest}+*.whl")
