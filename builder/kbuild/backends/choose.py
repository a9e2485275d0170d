"""The backends, by their names in build.backend."""

from kbuild.backends.base import Backend
from kbuild.backends.cmake.backend import CMake
from kbuild.backends.kernels.backend import Kernels
from kbuild.backends.pep517.backend import Pep517
from kbuild.model.recipe import Recipe

BACKENDS: dict[str, Backend] = {"cmake": CMake(), "pep517": Pep517(), "kernels": Kernels()}


def backend_of(recipe: Recipe) -> Backend:
    return BACKENDS[recipe.build.backend]
