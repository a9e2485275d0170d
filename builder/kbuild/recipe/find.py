"""Finds a project's recipe, which is a file of its own or a table in pyproject.toml."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from kbuild.errors import UsageError
from kbuild.formats.toml import Key, TomlFile
from kbuild.model.forms import PathLike
from kbuild.model.recipe import RECIPE_VERSION, Recipe, Text

RECIPE_FILE = "kbuild.toml"
LOCK_FILE = "kbuild.lock"
_TABLE = ("tool", "kbuild")


class NoRecipeError(UsageError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"there is no recipe: found neither {RECIPE_FILE} nor [tool.kbuild] in pyproject.toml",
            where=folder.absolute(),
            fix="pass --recipe FILE, or run `kbuild init` in an existing project or an empty folder",
        )


class _Pointer(Struct):
    recipe: Text


@dataclass(frozen=True)
class RecipeFile:
    file: TomlFile
    table: Key = ()  # The table of the file that holds the recipe.

    @property
    def lock_path(self) -> Path:
        path = self.file.path.absolute()
        return path.with_name(LOCK_FILE) if self.table else path.with_suffix(".lock")

    def decode(self) -> Recipe:
        return self.file.decode(Recipe, RECIPE_VERSION, self.table)

    def error(self, key: Key, message: str, fix: str) -> UsageError:
        """An error that points at the line of one of the recipe's keys."""
        return self.file.error((*self.table, *key), message, fix)


def recipe_folder() -> Path:
    """The nearest folder from this one upwards that has a recipe, within this repository, or else this one."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        pyproject = folder / "pyproject.toml"
        if (folder / RECIPE_FILE).exists() or (pyproject.is_file() and _has_recipe(TomlFile(pyproject, "recipe"))):
            return Path() if folder == here else folder
        if (folder / ".git").exists():
            break
    return Path()


def output_folder(out: PathLike, recipe: PathLike | None) -> PathLike:
    """The default folder lies beside the recipe, and not in the subfolder from which that was found."""
    return recipe_folder() / "dist" if out == "dist" and recipe is None else out


def _has_recipe(file: TomlFile) -> bool:
    tools = file.data.get("tool")
    return isinstance(tools, dict) and "kbuild" in tools


def find_recipe(path: Path) -> RecipeFile:
    """`path` is a recipe, a pyproject.toml, or a folder that holds either."""
    if path.is_dir():
        present = [path / name for name in (RECIPE_FILE, "pyproject.toml") if (path / name).exists()]
        if not present:
            raise NoRecipeError(path)
        path = present[0]
    file = TomlFile(path, "recipe")
    if path.name != "pyproject.toml":
        return RecipeFile(file)
    if not _has_recipe(file):
        raise NoRecipeError(path.parent)
    tools = file.data["tool"]
    if isinstance(tools["kbuild"], dict) and "recipe" in tools["kbuild"]:
        pointer = file.decode(_Pointer, RECIPE_VERSION, _TABLE)
        return RecipeFile(TomlFile(path.parent / pointer.recipe, "recipe"))
    return RecipeFile(file, _TABLE)
