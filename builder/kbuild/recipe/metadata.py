"""The project's `[project]` table."""

import warnings
from pathlib import Path

from pyproject_metadata import ConfigurationError, StandardMetadata

from kbuild.errors import UsageError
from kbuild.formats.toml import TomlFile


def read_metadata(folder: Path) -> StandardMetadata:
    file = TomlFile(folder / "pyproject.toml", "project file")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            metadata = StandardMetadata.from_pyproject(file.data, folder, allow_extra_keys=False)
    except (ConfigurationError, ValueError) as error:
        raise UsageError(str(error), where=file.path, fix="correct the [project] table") from None
    if metadata.dynamic:
        raise file.error(
            ("project", "dynamic"),
            f"'{metadata.dynamic[0]}' is dynamic, and a wheel's bytes may depend on its sources alone",
            f"write {metadata.dynamic[0]} into the [project] table",
        )
    for path in metadata_files(metadata, folder):
        if not path.resolve().is_relative_to(folder):
            raise UsageError(f"{path} lies outside the project", where=file.path, fix="move or copy it inside")
    return metadata


def metadata_files(metadata: StandardMetadata, folder: Path) -> list[Path]:
    """The files that METADATA is made from."""
    named = [getattr(metadata.readme, "file", None), getattr(metadata.license, "file", None)]
    return [folder / path for path in ("pyproject.toml", *filter(None, named), *(metadata.license_files or ()))]
