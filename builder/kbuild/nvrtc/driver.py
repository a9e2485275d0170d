"""Works out what `kbuild compile` was asked for, and compiles it for each architecture."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.errors import CannotCheckError, UsageError, suggestion
from kbuild.host.gpus import with_local_gpus
from kbuild.host.resources import usable_cores
from kbuild.model.arch import is_arch, plain_spelling, sorted_archs
from kbuild.model.cells import family_for, known_families, matrix_families
from kbuild.model.events import Listener, Notice
from kbuild.model.forms import PathLike
from kbuild.model.recipe import Recipe
from kbuild.nvrtc.compiler import Nvrtc
from kbuild.nvrtc.cuda import unit_for
from kbuild.nvrtc.work import CompileOptions, UnitResult, Work, compile_work
from kbuild.recipe.find import NoRecipeError, find_recipe, recipe_folder
from kbuild.recipe.resolve import resolve


def compile_file(
    file: str, given: PathLike | None, options: CompileOptions, notify: Listener
) -> tuple[UnitResult, ...]:
    recipe, folders = _read_recipe(given)
    kernels = _tilelang_kernels(file, recipe, folders[0]) if folders else []
    if not kernels and (file.endswith(".py") or not Path(file).is_file()):
        known = recipe.tilelang.kernels
        fix = suggestion(file, known) if known else "give a .cu file, or name the factory in [tilelang.kernels]"
        raise UsageError(f"{file} is neither a CUDA file nor a TileLang kernel of the recipe", fix=fix)
    nvrtc = Nvrtc(options.use_cache)
    archs = _architectures(recipe, with_local_gpus(options.sm))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(usable_cores()) as pool:
        if kernels or recipe.build.headers:
            from kbuild.nvrtc import locked  # This imports the whole build system, which is slow.
        if kernels:
            work = locked.lower_kernels(given, kernels, archs, options, notify)
        else:
            if recipe.build.headers:
                folders.append(stack.enter_context(locked.header_folder(given, notify)))
            unit = unit_for(Path(file).absolute(), [*options.include, *folders], nvrtc.includes, options.flags)
            work = [Work(name=file, stem=Path(file).stem, arch=arch, unit=unit) for arch in archs]
        outcomes = list(pool.map(lambda item: compile_work(nvrtc, item, options), work))
    for warning in dict.fromkeys(warning for _, warning in outcomes if warning):
        notify(Notice(warning, warning=True))
    results = tuple(result for result, _ in outcomes)
    if all(result.ok and not result.kernels for result in results):
        fix = "choose an --sm that it has a set for" if kernels else "instantiate a template: --kernel 'NAME<float>'"
        raise CannotCheckError(f"{file} gave no kernel", fix=fix)
    return results


def _read_recipe(given: PathLike | None) -> tuple[Recipe, list[Path]]:
    """Return the recipe and, inside a project, its folder. Loading the whole project would slow every start."""
    try:
        file = find_recipe(Path(given or recipe_folder()))
    except NoRecipeError:
        if given is not None:
            raise
        return Recipe(), []
    written = file.decode()  # Resolving drops project.path.
    return resolve(file, written, {}), [(file.file.path.parent / written.project.path).resolve()]


def _tilelang_kernels(wanted: str, recipe: Recipe, folder: Path) -> list[str]:
    """Find the recipe's kernels that match a name, a FILE.py or a FILE.py:FUNCTION."""
    file, _, function = wanted.rpartition(":") if ".py:" in wanted else (wanted, "", "")
    names = []
    for name, kernel in recipe.tilelang.kernels.items():
        place, _, factory = kernel.factory.rpartition(":")
        if name == wanted or ((folder / place).resolve() == Path(file).resolve() and function in ("", factory)):
            names.append(name)
    return names


def _architectures(recipe: Recipe, sms: list[str]) -> tuple[str, ...]:
    """A family or a GPU stands for the family's architectures, and any other architecture stands for itself."""
    families = known_families(recipe)
    archs = []
    for sm in sms or ["all"]:
        if is_arch(spelling := plain_spelling(sm)) and spelling not in families:
            archs.append(spelling)
        elif sm.lower() == "all":
            archs += [arch for name in matrix_families(recipe) for arch in families[name].archs]
        elif name := family_for(sm, families):
            archs += families[name].archs
        else:
            raise UsageError(f"'{sm}' is not an SM or a known GPU", fix=suggestion(sm, [*families, "all", "auto"]))
    return sorted_archs(archs)
