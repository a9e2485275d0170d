"""Fills a recipe in from build.toml, and refuses what the two disagree on."""

import json
import posixpath
from collections.abc import Iterator

from msgspec import structs

from kbuild.backends.kernels.capabilities import fitting_archs, known_capabilities
from kbuild.backends.kernels.units import COMPILED_SUFFIXES
from kbuild.errors import UsageError
from kbuild.formats.toml import Key, lookup
from kbuild.model.arch import sorted_archs
from kbuild.model.build_toml import CUTLASS_REPOSITORY, CUTLASS_TAGS, Bounds, BuildToml
from kbuild.model.cells import known_families
from kbuild.model.recipe import Build, Recipe, ThirdParty
from kbuild.model.versions import numbers
from kbuild.recipe.build_toml import BuildFile
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.third_party import unfilled_submodules
from kbuild.workspace.job import Job

CUTLASS_INCLUDES = ("include", "tools/util/include")


def resolved(file: RecipeFile, recipe: Recipe, build: BuildToml) -> Recipe:
    if not recipe.matrix.torch:
        raise file.error(("matrix", "torch"), "a build.toml project is a torch extension", "name a version of torch")
    bounded: dict[str, Bounds] = {"cuda": build.general.cuda, "torch": build.torch}
    for axis, bounds in bounded.items():
        for version in getattr(recipe.matrix, axis):
            if not bounds.admits(version):
                message = f"build.toml allows {axis} {bounds.in_words}, and the recipe has {version}"
                raise file.error(("matrix", axis), message, f"set matrix.{axis} to a version that it allows")
    # Hugging Face's builder leaves these in the project when it runs there. kbuild writes its own.
    generated = ("**/torch-ext/registration.h", f"**/{build.package_folder}/_ops.py")
    project = structs.replace(
        recipe.project, packages=(build.package_folder,), exclude=(*recipe.project.exclude, *generated)
    )
    cutlasses = {name: _cutlass(name, recipe.sources.get(name, ThirdParty())) for name in build.cutlasses}
    return structs.replace(
        recipe, project=project, sources=recipe.sources | cutlasses, build=_with_abi(file, recipe.build, build)
    )


def _with_abi(file: RecipeFile, settings: Build, build: BuildToml) -> Build:
    """build.toml supplies the defaults of build.abi and build.torch_target."""
    target = build.torch.stable_abi
    written = lookup(file.file.data, *map(str, file.table), "build")
    if "abi" not in written:
        settings = structs.replace(settings, abi="stable" if target else "classic")
    if target and "torch_target" not in written:
        settings = structs.replace(settings, torch_target=target)
    if target and numbers(settings.torch_target) < numbers(target):
        message = f"build.toml needs the stable ABI of torch {target}"
        raise file.error(("build", "torch_target"), message, "remove build.torch_target")
    return settings


def _cutlass(name: str, given: ThirdParty) -> ThirdParty:
    """A table of the recipe with the dependency's name can take it from elsewhere, or keep more of it."""
    if not any((given.git, given.url, given.pypi, given.conda, given.path)):
        given = structs.replace(given, git=CUTLASS_REPOSITORY, rev=CUTLASS_TAGS[name])
    paths = given.paths or (CUTLASS_INCLUDES if given.git == CUTLASS_REPOSITORY else ())
    return structs.replace(given, paths=paths, at=given.at or f"_kbuild/{name}")


def check_job(job: Job, read: BuildFile) -> None:
    build = read.build
    cuda = job.cell.cuda
    if not build.general.cuda.admits(cuda):  # The host runner has replaced the recipe's CUDA with the machine's.
        message = f"the project allows CUDA {build.general.cuda.in_words}, and this machine has {cuda}"
        raise read.file.error(("general", "cuda"), message, "use --runner auto")
    for name in build.cutlasses:
        if not job.hermetic and not job.recipe.sources[name].path:
            fix = f'use --runner auto, or give a copy of CUTLASS in the recipe: sources.{name}.path = "FOLDER"'
            raise UsageError(f"the host runner cannot fetch {name}", where=job.project.recipe_path, fix=fix)
    _check_sources(job, read)
    _check_gpus(job, read)


def _check_sources(job: Job, read: BuildFile) -> None:
    project = job.project
    # The lock supplies the files of these folders later.
    placed = [source.at for source in job.recipe.sources.values() if source.at] + unfilled_submodules(project, ())
    for key, source in _listed_sources(read.build, job.cell.cuda):
        name = project.prefix + posixpath.normpath(source)
        if name in job.sources.files or name.startswith(tuple(f"{at}/" for at in placed)):
            continue
        if (project.root / name).is_file():
            raise read.file.error(key, f"the build does not see {source}", "check project.include and project.exclude")
        if source.endswith(COMPILED_SUFFIXES) or (project.root / name).is_dir():
            raise read.file.error(key, f"there is no file {source}", "give each file by its path from build.toml")


def _listed_sources(build: BuildToml, cuda: str) -> Iterator[tuple[Key, str]]:
    for index, source in enumerate(build.torch.src):
        yield ("torch", "src", index), source
    for name, kernel in build.kernels_for(cuda).items():
        for index, source in enumerate(kernel.src):
            yield ("kernel", name, "src", index), source


def _check_gpus(job: Job, read: BuildFile) -> None:
    """A wheel must not be named for a GPU that no kernel is for, nor lack a kernel that is for one of its GPUs."""
    cell = job.cell
    kernels = read.build.kernels_for(cell.cuda)
    for name, kernel in kernels.items():
        if kernel.cuda_capabilities and not known_capabilities(kernel, cell.cuda):
            message = f"nvcc {cell.cuda} can compile for none of {', '.join(kernel.cuda_capabilities)}"
            fix = "change matrix.cuda, or give the kernel a cuda-minver, so that an older CUDA leaves it out"
            raise read.file.error(("kernel", name, "cuda-capabilities"), message, fix)
    for family in cell.families:
        own = {arch.rstrip("af") for arch in known_families(job.recipe)[family].archs}
        archs = sorted_archs(
            arch for arch in cell.archs if arch.rstrip("af") in own
        )  # The cell has this CUDA's suffix.
        fitting = fitting_archs(read.build, archs, cell.cuda)
        if fitting != archs:
            fix = f"remove {family} from matrix.sm"
            message = f"with CUDA {cell.cuda}, no kernel of build.toml is for a GPU of the family {family}"
            if fitting:
                fix = f"set families.{family}.archs = {json.dumps(fitting)}"
                message = f"the cuda-capabilities of build.toml do not fit the architectures of the family {family}"
            raise UsageError(message, where=job.project.recipe_path, fix=fix)
