"""The types of Hugging Face's build.toml, as far as they concern CUDA, and the names that it has for dependencies."""

from typing import Annotated

from msgspec import Meta, Struct, field

from kbuild.model.forms import form
from kbuild.model.recipe import Text, TorchTarget
from kbuild.model.versions import numbers

BUILD_TOML = "build.toml"
NEWEST_EDITION = 5

CUTLASS_REPOSITORY = "https://github.com/NVIDIA/cutlass.git"
# The format names only a minor version. These are the releases that Hugging Face's builder takes for them.
CUTLASS_TAGS = {
    "cutlass_2_10": "v2.10.0",
    "cutlass_3_5": "v3.5.1",
    "cutlass_3_6": "v3.6.0",
    "cutlass_3_8": "v3.8.0",
    "cutlass_3_9": "v3.9.2",
    "cutlass_4_0": "v4.0.0",
    "cutlass_4_4": "v4.4.2",
    "cutlass_4_5": "v4.5.2",
}
# A kernel may require only these Python packages. The keys are the format's own names for them.
PYTHON_DEPENDS = {
    "einops": "einops",
    "helion": "helion",
    "tvm-ffi": "apache-tvm-ffi",
    "nvidia-cutlass-dsl": "nvidia-cutlass-dsl",
}

# CMake reads ; $ [ and ] as syntax even in quoted text, and kbuild's CMake module takes * for a glob.
_Path = Annotated[str, form(r'[^\x00-\x1f;$\[\]*"\\]+', 'a path with forward slashes, and none of ; $ [ ] * "')]
_Flag = Annotated[str, form(r"[^\x00-\x1f;$\[\]]*[^\x00-\x1f;$\[\]\\]", "one flag that holds none of ; $ [ ]")]
_Name = Annotated[str, form(r"[a-z][a-z0-9_-]*[a-z0-9]", "a name of lower-case letters, digits and hyphens")]
_Version = Annotated[str, form(r"[0-9]{1,4}\.[0-9]{1,4}(\.[0-9]{1,4})?", "a version such as 12.8")]
_Capability = Annotated[str, form(r"[1-9][0-9]?\.[0-9][af]?(\+PTX)?", "a capability such as 8.0, 9.0a or 12.0+PTX")]
_Extension = Annotated[str, form(r"\w[\w.+-]*", "a file extension without its dot, such as json")]
_Line = Annotated[str, form(r"[^\x00-\x1f]+", "one line of text")]


class Bounds(Struct, frozen=True, kw_only=True, rename="kebab"):
    minver: _Version | None = None
    maxver: _Version | None = None

    def admits(self, version: str) -> bool:
        """Both bounds are inclusive, and a highest version of 2.9 admits 2.9.1."""
        given = (*numbers(version), 0, 0)
        lowest = numbers(self.minver or "")
        highest = numbers(self.maxver or "")
        return given >= lowest and given[: len(highest)] <= highest

    @property
    def in_words(self) -> str:
        if self.minver and self.maxver:
            return f"{self.minver} to {self.maxver}"
        return f"{self.minver} or later" if self.minver else f"{self.maxver} or earlier"


class Cuda(Bounds, frozen=True, kw_only=True, rename="kebab"):
    python_depends: tuple[Text, ...] = ()


class General(Struct, frozen=True, kw_only=True, rename="kebab"):
    name: _Name
    version: Annotated[int, Meta(ge=0)] = 1
    edition: int | None = None
    license: _Line | None = None
    upstream: _Line | None = None
    source: _Line | None = None
    backends: tuple[Text, ...] | None = None  # Before this key existed, the kernels alone named the backends.
    python_depends: tuple[Text, ...] = ()
    cuda: Cuda = field(default_factory=Cuda)


class Binding(Bounds, frozen=True, kw_only=True, rename="kebab"):
    """The `[torch]` table, which has the files that register the operators."""

    src: tuple[_Path, ...] = ()
    include: tuple[_Path, ...] = ()
    pyext: tuple[_Extension, ...] = ()
    cxx_flags: tuple[_Flag, ...] = ()
    stable_abi: TorchTarget | None = None


class CudaKernel(Struct, frozen=True, kw_only=True, rename="kebab"):
    backend: Text
    src: Annotated[tuple[_Path, ...], Meta(min_length=1)]
    include: tuple[_Path, ...] = ()
    depends: tuple[Text, ...] = ()
    cxx_flags: tuple[_Flag, ...] = ()
    cuda_flags: tuple[_Flag, ...] = ()
    cuda_capabilities: tuple[_Capability, ...] = ()
    cuda_minver: _Version | None = None

    @property
    def has_gpu_code(self) -> bool:
        return any(name.endswith(".cu") for name in self.src)

    @property
    def cutlass(self) -> str | None:
        return next((name for name in self.depends if name in CUTLASS_TAGS), None)


class BuildToml(Struct, frozen=True, kw_only=True):
    general: General
    torch: Binding
    kernel: dict[Text, CudaKernel]

    @property
    def package(self) -> str:
        return self.general.name.replace("-", "_")

    @property
    def package_folder(self) -> str:
        return f"torch-ext/{self.package}"

    @property
    def cutlasses(self) -> list[str]:
        return sorted({kernel.cutlass for kernel in self.kernel.values() if kernel.cutlass})

    def kernels_for(self, cuda: str) -> dict[str, CudaKernel]:
        """The kernels that this CUDA is new enough for."""
        return {name: kernel for name, kernel in self.kernel.items() if Bounds(minver=kernel.cuda_minver).admits(cuda)}
