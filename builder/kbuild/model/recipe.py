"""The types of the recipe. Its parser, its JSON Schema and its reference page are all derived from them."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, field

from kbuild.model.arch import ARCH_PATTERN
from kbuild.model.changes import RegressionKind
from kbuild.model.findings import WarningCode
from kbuild.model.forms import SIZE_PATTERN, CudaVersion, PythonVersion, Sm, form

RECIPE_VERSION = 1

Cpu = Literal["x86_64", "aarch64"]
RunnerName = Literal["auto", "bwrap", "podman", "docker", "inplace", "host"]
SuiteName = Literal["cpu", "smoke", "bounded", "full"]
Sanitizer = Literal["memcheck", "racecheck", "initcheck", "synccheck"]
SANITIZERS: tuple[Sanitizer, ...] = get_args(Sanitizer)

Arch = Annotated[str, form(ARCH_PATTERN, "an architecture such as 89, 90a or 100f", sm=True)]
Archs = Annotated[tuple[Arch, ...], Meta(min_length=1)]
FamilyName = Annotated[str, form(r"[a-z0-9]+", "lower-case letters and digits", sm=True)]
_PRE_RELEASE = r"((a|b|rc)[0-9]+)?(\.post[0-9]+)?(\.dev[0-9]+)?"
TorchVersion = Annotated[str, form(rf"[0-9]+\.[0-9]+\.[0-9]+{_PRE_RELEASE}", "a full torch version such as 2.11.0")]
TorchTarget = Annotated[str, form(r"2\.(9|[1-9][0-9])", "a torch release of 2.9 or later, such as 2.10")]
Size = Annotated[str, form(SIZE_PATTERN, "a size such as '50 MB' or '1.5 GiB'")]
Variable = Annotated[str, form(r"[A-Za-z_][A-Za-z0-9_]*", "a name of letters, digits and underscores")]
Image = Annotated[str, form(r"([a-z0-9][\w.:/-]*@)?sha256:[0-9a-f]{64}", "an image pinned by digest, NAME@sha256:...")]
Text = Annotated[str, form(r"[^\x00]*[^\s\x00][^\x00]*", "some text")]
Factory = Annotated[str, form(r"[^:\x00]+:[A-Za-z_]\w*", "FILE.py:NAME or MODULE:NAME")]
SourceName = Annotated[str, form(r"\w[\w.+-]*", "a name of letters, digits and . + - _")]
Count = Annotated[int, Meta(ge=1, le=4096)]
Percentage = Annotated[float, Meta(ge=0, le=100, extra={"expected": "a percentage from 0 to 100", "sm": False})]


def _doc(text: str) -> Meta:
    return Meta(description=text)


class Project(Struct, frozen=True, kw_only=True):
    path: Annotated[Text, _doc("The folder with the project's build files, relative to the recipe.")] = "."
    version: Annotated[Text | None, _doc("A version to use instead of the project's own. `--set-version` sets it.")] = (
        None
    )
    root: Annotated[
        Text | None,
        _doc("The folder that holds the sources, if it lies above the project. It is relative to the recipe."),
    ] = None
    packages: Annotated[
        tuple[Text, ...],
        _doc(
            "The package folders that the cmake backend ships. Default: the project's name, in `.`, `python` or `src`."
        ),
    ] = ()
    include: Annotated[
        tuple[Text, ...], _doc("The files that the build sees, as gitignore patterns from the root.")
    ] = ("*",)
    exclude: Annotated[tuple[Text, ...], _doc("The files to leave out of those.")] = ()


class Exclusion(Struct, frozen=True, kw_only=True, omit_defaults=True):
    sm: Sm | None = None
    cuda: CudaVersion | None = None
    torch: TorchVersion | None = None
    python: PythonVersion | None = None
    cpu: Cpu | None = None


class Matrix(Struct, frozen=True, kw_only=True):
    sm: Annotated[
        tuple[Sm, ...],
        Meta(min_length=1),
        _doc('The SM families to build for. `"all"` gives one wheel for all of them.'),
    ] = ("80", "90", "100")
    cuda: Annotated[tuple[CudaVersion, ...], Meta(min_length=1), _doc("The CUDA versions.")] = ("13.0",)
    torch: Annotated[tuple[TorchVersion, ...], _doc("The torch versions, or `[]` for a project without torch.")] = (
        "2.11.0",
    )
    python: Annotated[
        tuple[PythonVersion, ...],
        Meta(min_length=1),
        _doc("The Python versions. A stable-ABI build runs the oldest, if it runs Python at all."),
    ] = ("3.12",)
    cpu: Annotated[tuple[Cpu, ...], _doc("The CPU architectures. Default: this machine's, or those of `--cpu`.")] = ()
    exclude: Annotated[
        tuple[Exclusion, ...],
        _doc("The combinations to leave out, as tables of `sm`, `cuda`, `torch`, `python`, `cpu`."),
    ] = ()


class Family(Struct, frozen=True, kw_only=True):
    archs: Annotated[
        tuple[Arch, ...], _doc("The architectures that are compiled to SASS. A built-in family may leave this out.")
    ] = ()
    ptx: Annotated[tuple[Arch, ...], _doc("The architectures that are kept as PTX, for later GPUs to compile.")] = ()
    env: Annotated[dict[Variable, str], _doc("These are added to build.env for this family.")] = {}
    defines: Annotated[dict[Variable, str], _doc("These are added to build.defines for this family.")] = {}


class ThirdParty(Struct, frozen=True, kw_only=True, omit_defaults=True):
    git: Annotated[Text | None, _doc("The URL of a git repository.")] = None
    rev: Annotated[Text | None, _doc("Its tag, branch or commit.")] = None
    url: Annotated[Text | None, _doc("The URL of a tar or zip archive.")] = None
    pypi: Annotated[Text | None, _doc("A Python package, such as `nvidia-cutlass==4.2.0.0`.")] = None
    conda: Annotated[Text | None, _doc("A conda-forge package, such as `spdlog=1.15.0`.")] = None
    path: Annotated[Text | None, _doc("A folder of this machine, relative to the recipe.")] = None
    subdirectory: Annotated[Text | None, _doc("The folder within it to use as its top.")] = None
    paths: Annotated[tuple[Text, ...], _doc("The only folders and files of it to keep.")] = ()
    at: Annotated[
        Text | None, _doc("Where it goes in the sources. Without this, NAME is the FetchContent or CPM name.")
    ] = None


class Build(Struct, frozen=True, kw_only=True):
    backend: Annotated[
        Literal["cmake", "pep517", "kernels"],
        _doc(
            "`cmake` uses kbuild's CMake module, `pep517` runs [the project's own build](adopting.md), and `kernels`"
            " reads [Hugging Face's build.toml](build-toml.md)."
        ),
    ] = "cmake"
    abi: Annotated[
        Literal["stable", "classic"],
        _doc("`stable` gives one wheel for every Python and every later torch. `classic` gives one for each."),
    ] = "stable"
    gpu_code: Annotated[
        Literal["compiled", "jit"],
        _doc("With `jit`, the project compiles its kernels at run time, and one wheel serves every GPU."),
    ] = "compiled"
    torch_target: Annotated[TorchTarget, _doc("The oldest torch that a stable-ABI wheel loads on.")] = "2.10"
    headers: Annotated[tuple[Text, ...], _doc("Extra conda-forge packages, such as `cutlass=4.3`.")] = ()
    requires: Annotated[
        tuple[Text, ...],
        _doc("More Python packages for a build that runs Python: pep517, TileLang, or one without torch."),
    ] = ()
    env: Annotated[dict[Variable, str], _doc("The environment variables of the build. `--env` adds to them.")] = {}
    defines: Annotated[dict[Variable, str], _doc("CMake cache variables.")] = {}
    config_settings: Annotated[dict[Text, str], _doc("Settings for a pep517 backend, as pip's `-C` passes them.")] = {}
    source_sm: Annotated[
        dict[Text, Archs], _doc("For pep517, maps globs of sources to the only architectures that they compile for.")
    ] = {}
    warnings: Annotated[Literal["show", "error"], _doc("With `error`, a compiler's warning fails the build.")] = "show"
    image: Annotated[Image | None, _doc("Your own image for podman and Docker, pinned by digest.")] = None
    runner: Annotated[RunnerName, _doc("Where the compilers run.")] = "auto"
    jobs: Annotated[
        Count | None, _doc("The most compilers that run at once. Default: what cores and memory allow.")
    ] = None
    nvcc_threads: Annotated[Count | None, _doc("The threads of each nvcc. Default: the spare cores.")] = None


class Wheel(Struct, frozen=True, kw_only=True):
    required_files: Annotated[tuple[Text, ...], _doc("Globs that must each match a file in the wheel.")] = ()
    max_size: Annotated[Size | None, _doc("The largest wheel allowed, such as `50 MB`.")] = None
    guard: Annotated[bool, _doc("Whether importing the package checks the GPUs, and torch if the project uses it.")] = (
        True
    )
    external: Annotated[
        tuple[Text, ...], _doc("For pep517, globs of libraries not to bundle, such as `libnuma.so*`.")
    ] = ()


class Suite(Struct, frozen=True, kw_only=True):
    args: Annotated[tuple[str, ...] | None, _doc("The arguments for pytest. Default: the suite's markers.")] = None
    timeout: Annotated[
        Annotated[int, Meta(ge=1, le=1_000_000)] | None,
        _doc("The number of seconds after which the run counts as hung."),
    ] = None


class Benchmarks(Struct, frozen=True, kw_only=True):
    path: Annotated[
        Text | None, _doc("The file or folder of [benchmarks](regressions.md#benchmarks), within the folder of tests.")
    ] = None
    tolerance: Annotated[Percentage, _doc("The percentage by which a benchmark may get slower.")] = 5.0
    turns: Annotated[
        Annotated[int, Meta(ge=3, le=100)], _doc("The most times that each wheel runs the benchmarks.")
    ] = 7
    timeout: Annotated[
        Annotated[int, Meta(ge=1, le=1_000_000)], _doc("The number of seconds after which one turn counts as hung.")
    ] = 600


class Tests(Struct, frozen=True, kw_only=True):
    path: Annotated[Text, _doc("The folder of pytest files, relative to the project.")] = "tests"
    requires: Annotated[tuple[Text, ...], _doc("Packages that the tests need besides the wheel's own.")] = ()
    optional: Annotated[
        tuple[Text, ...],
        _doc("Packages that the tests use if the interpreter already has them."),
    ] = ()
    observe_kernels: Annotated[bool, _doc("Whether to record [which kernels run](testing.md#kernel-coverage).")] = True
    kernel_coverage: Annotated[
        Percentage, _doc("The percentage of the wheel's kernels that must run for a receipt to count.")
    ] = 0.0
    sanitize: Annotated[
        tuple[Sanitizer, ...],
        _doc("The [sanitizers](debugging.md) under which the smoke suite must pass for a release."),
    ] = ()
    suites: dict[SuiteName, Suite] = {}
    benchmarks: Benchmarks = field(default_factory=Benchmarks)


class AcceptedRegression(Struct, frozen=True, kw_only=True):
    kind: Annotated[RegressionKind, _doc("The [regression](regressions.md) to accept.")]
    name: Annotated[Text, _doc("The kernel, benchmark or file as the report names it. `*` matches any text.")] = "*"
    version: Annotated[Text | None, _doc("The only release for which it is accepted. Default: every release.")] = None
    reason: Annotated[Text, _doc("Why it is accepted. The report shows this.")]


class Waiver(Struct, frozen=True, kw_only=True):
    code: Annotated[WarningCode, _doc("The warning to accept.")]
    member: Annotated[Text, _doc("A glob of the wheel's files that it applies to.")] = "*"
    reason: Annotated[Text, _doc("Why it is accepted. Every report shows this.")]


class ArgumentSet(Struct, frozen=True, kw_only=True):
    args: Annotated[dict[Variable, Any], _doc("The factory's arguments for one specialisation.")] = {}
    families: Annotated[tuple[FamilyName, ...], _doc("Only for these families. Default: all.")] = ()
    sm: Annotated[tuple[Arch, ...], _doc("Only for these architectures, by number. Default: all.")] = ()


class Kernel(Struct, frozen=True, kw_only=True):
    factory: Annotated[Factory, _doc("`FILE.py:NAME` in the project, or `MODULE:NAME` of build.requires.")]
    args: Annotated[dict[Variable, Any], _doc("Arguments that all its sets share.")] = {}
    outputs: Annotated[
        tuple[Annotated[int, Meta(ge=-256, le=256)], ...] | None,
        _doc("Positions of the tensors to allocate and return. Default: the factory's `out_idx`."),
    ] = None
    select: Annotated[tuple[Variable, ...], _doc("Factory arguments that the caller gives, to choose a set.")] = ()
    sets: tuple[ArgumentSet, ...] = ()


class Device(Struct, frozen=True, kw_only=True):
    sm_count: Annotated[Count | None, _doc("The multiprocessors that factories are told of.")] = None
    shared_memory: Annotated[
        Annotated[int, Meta(ge=1024, le=1 << 24)] | None, _doc("The most shared memory of one block, in bytes.")
    ] = None


class TileLang(Struct, frozen=True, kw_only=True):
    version: Annotated[Text, _doc("The [version of TileLang](tilelang.md#choose-the-version) to build with.")] = (
        "0.1.15"
    )
    specialisations: Annotated[
        Text | None, _doc("For pep517, a Python file that calls each factory to compile, relative to the project.")
    ] = None
    kernels: dict[Variable, Kernel] = {}
    devices: dict[FamilyName, Device] = {}


class Recipe(Struct, frozen=True, kw_only=True):
    schema_version: Annotated[int, Meta(ge=1), _doc("The version of this format.")] = RECIPE_VERSION
    project: Project = field(default_factory=Project)
    matrix: Matrix = field(default_factory=Matrix)
    families: dict[FamilyName, Family] = {}
    sources: dict[SourceName, ThirdParty] = {}
    build: Build = field(default_factory=Build)
    wheel: Wheel = field(default_factory=Wheel)
    tests: Tests = field(default_factory=Tests)
    tilelang: TileLang = field(default_factory=TileLang)
    waivers: tuple[Waiver, ...] = ()
    accepted_regressions: tuple[AcceptedRegression, ...] = ()


# Each suite's default arguments for pytest, and its timeout in seconds.
DEFAULT_SUITES: dict[SuiteName, tuple[tuple[str, ...], int]] = {
    "cpu": (("-m", "cpu"), 600),
    "smoke": (("-m", "smoke"), 600),
    "bounded": (("-m", "smoke or bounded"), 1800),
    "full": ((), 7200),
}


def suite_args(tests: Tests, suite: SuiteName) -> tuple[str, ...]:
    args = tests.suites.get(suite, Suite()).args
    return DEFAULT_SUITES[suite][0] if args is None else args
