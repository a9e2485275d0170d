"""Makes the files of a CI pipeline for a project."""

import contextlib
import json
import os
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from msgspec import Struct

from kbuild.errors import UsageError, suggestion
from kbuild.recipe.git import git, without_credentials
from kbuild.shipped import TEMPLATES


class _System(Struct, frozen=True):
    files: dict[str, str]  # The template of each file, by its path in the repository.
    variable: str  # This is how the pipeline reads KBUILD_REQUIREMENT from the repository's settings.


_SYSTEMS = {
    "github": _System(
        {".github/workflows/kbuild.yml": "github.yml", ".github/workflows/kbuild-jobs.yml": "github-jobs.yml"},
        "${{ vars.KBUILD_REQUIREMENT }}",
    ),
    "gitlab": _System(
        {".gitlab-ci.yml": "gitlab.yml", ".kbuild-defaults.yml": "gitlab-defaults.yml"}, "$KBUILD_REQUIREMENT"
    ),
}


class Pipeline(Struct, frozen=True):
    files: dict[Path, str]
    to_do: tuple[str, ...]


def pipeline_for(folder: Path, name: str) -> Pipeline:
    """`folder` has the recipe. The files go to the top of its repository, and none of them may exist yet."""
    if name not in _SYSTEMS:
        raise UsageError(f"there is no pipeline for '{name}'", where="--ci", fix=suggestion(name, _SYSTEMS))
    system = _SYSTEMS[name]
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    recipe = "" if top == folder else folder.relative_to(top).as_posix()
    if "$" in recipe:
        raise UsageError(f"a pipeline would take the $ in {recipe} for a variable", fix="rename that folder")
    requirement = own_requirement()
    files = {}
    for path, template in system.files.items():
        if os.path.lexists(top / path):
            raise UsageError(
                f"{top} already has {path}", fix="move it away, and merge the two later. Nothing was written"
            )
        text = (TEMPLATES / "ci" / template).read_text()
        # A string of JSON is one of YAML too.
        text = text.replace("@REQUIREMENT@", json.dumps(requirement or system.variable))
        files[top / path] = text.replace("@RECIPE@", json.dumps(recipe))
    to_do = [f"set the variables that the top of {next(iter(system.files))} lists"]
    if requirement is None:
        to_do.append(
            "set the variable KBUILD_REQUIREMENT to where CI can get kbuild, such as `kbuild[cloud] @ git+URL@COMMIT`."
            " This kbuild was installed from a place that only this machine has"
        )
    return Pipeline(files, tuple(to_do))


def own_requirement() -> str | None:
    """Return what pip on another machine can install this very kbuild from. Its bare name could be anyone's package."""
    origin = {}
    with contextlib.suppress(PackageNotFoundError):
        origin = json.loads(distribution("kbuild").read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    commit = origin.get("vcs_info", {}).get("commit_id")
    if "dir_info" in origin and (clone := Path(url2pathname(urlsplit(url).path))).is_dir():
        url = git(clone, "remote", "get-url", "origin").stdout.strip()
        commit = git(clone, "rev-parse", "HEAD").stdout.strip()
        # CI could not fetch a commit that has not been pushed.
        if not git(clone, "branch", "--remotes", "--contains", "HEAD").stdout.strip():
            return None
    if urlsplit(url).scheme not in ("https", "ssh") or "$" in url:
        return None
    return (
        f"kbuild[cloud] @ git+{without_credentials(url)}@{commit}"
        if commit
        else f"kbuild[cloud] @ {without_credentials(url)}"
    )
