"""Rules for which GPU code runs on which GPU. An architecture is nvcc's name without `sm_`: '80', '90a', '100f'."""

import functools
import re
from collections.abc import Iterable
from typing import Literal

from kbuild.errors import UsageError, suggestion
from kbuild.model import gpus
from kbuild.model.gpus import Capability, Gpu
from kbuild.model.versions import numbers

ARCH_PATTERN = r"([1-9][0-9]?)([0-9])([af]?)"
JIT = "jit"  # This stands for the code of a project that compiles its kernels at run time, for whatever GPU it finds.


@functools.lru_cache(maxsize=256)  # A large library has thousands of images, of a few architectures.
def _split(arch: str) -> tuple[Capability, str]:
    match = re.fullmatch(ARCH_PATTERN, arch)
    if match is None:
        raise ValueError(f"not an architecture: {arch!r}")
    return (int(match[1]), int(match[2])), match[3]


def is_arch(text: str) -> bool:
    return re.fullmatch(ARCH_PATTERN, text) is not None


def capability_of(arch: str) -> Capability:
    return _split(arch)[0]


def sm_name(capability: Capability) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def arch_name(arch: str) -> str:
    return "run-time code" if arch == JIT else f"sm_{arch}"


def gpu_name(gpu: Gpu) -> str:
    return gpu if isinstance(gpu, str) else sm_name(gpu)


def dotted(arch: str) -> str:
    """Spell an architecture as torch does, such as '9.0a'."""
    (major, minor), suffix = _split(arch)
    return f"{major}.{minor}{suffix}"


def sorted_archs(archs: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(archs), key=lambda arch: (numbers(arch), arch)))


def sass_runs_on(arch: str, gpu: Capability) -> bool:
    built, suffix = _split(arch)
    if suffix == "a" or (suffix == "f" and gpus.OWN_FAMILY & {built, gpu}):
        return built == gpu
    return built[0] == gpu[0] and built <= gpu


def ptx_runs_on(arch: str, gpu: Capability) -> bool:
    built, suffix = _split(arch)
    return sass_runs_on(arch, gpu) if suffix else built <= gpu


def loaded_on(gpu: Capability, sass: Iterable[str], ptx: Iterable[str] = ()) -> str | None:
    """Return the architecture whose code the driver would load, or None if nothing fits."""
    fitting = [arch for arch in sass if sass_runs_on(arch, gpu)] or [arch for arch in ptx if ptx_runs_on(arch, gpu)]
    return sorted_archs(fitting)[-1] if fitting else None


def plain_spelling(text: str) -> str:
    """'SM_90a', 'sm90a' and '9.0a' all become '90a'. Other text is only put in lower case."""
    text = text.strip().lower()
    match = re.fullmatch(r"(?:sm|compute)?[_\- ]?([0-9]+)\.?([0-9][a-z]?)", text)
    return match[1] + match[2] if match else text


def parse_gpu(text: str) -> Gpu | None:
    """Return a capability, an AMD target such as 'gfx942', or None if the spelling is not known."""
    spelling = plain_spelling(text)
    if is_arch(spelling):
        return capability_of(spelling)
    if match := re.fullmatch(r"(gfx[0-9a-f]{3,4})(:.*)?", spelling):
        return match[1]
    return _named_gpu(spelling)


def _named_gpu(name: str) -> Gpu | None:
    """Understand every word of a name such as 'nvidia a100-sxm4-80gb', or else none of it."""
    spaced = re.sub(r"(?<=[0-9]{4})(?=ti\b)|(?<=[45]090)(?=d\b)", " ", name)
    words = [word for word in re.split(r"[\s_()-]+", spaced) if word and not re.fullmatch(gpus.NEUTRAL_WORDS, word)]
    architectures = [gpus.ARCHITECTURES[word] for word in words if word in gpus.ARCHITECTURES]
    model_words = [word for word in words if word not in gpus.ARCHITECTURES]
    if len(model_words) > 1 and model_words[-1] in ("16", "24", "32", "40", "48", "80", "94", "96", "141"):
        model_words.pop()  # It is the memory in GB.
    model = "".join(model_words)
    if not model:
        return architectures[0][0] if len(architectures) == 1 else None
    found: Gpu | None = gpus.NVIDIA_MODELS.get(model) or gpus.AMD_NAMES.get(model)
    if found is None and "ada" in words:  # Only that word tells the RTX 6000 Ada from the Quadro RTX 6000.
        found = gpus.NVIDIA_MODELS.get(f"{model}ada")
    return found if all(found in capabilities for capabilities in architectures) else None


def checked_gpu(text: str) -> Gpu:
    """Return the GPU that a value of --sm names, or refuse the value."""
    gpu = parse_gpu(text)
    if gpu is None:
        fix = suggestion(text, gpus.NVIDIA_NAMES, otherwise="give one such as 90 or H100")
        raise UsageError(f"'{text}' is not an SM or a known GPU", where="--sm", fix=fix)
    return gpu


def checked_nvidia_gpu(value: str | int | None) -> Capability | None:
    gpu = None if value is None else checked_gpu(str(value))
    if isinstance(gpu, str):
        raise UsageError(f"'{value}' is not an NVIDIA GPU", where="--sm", fix="give one such as 89 or L40S")
    return gpu


def implied_cpu(text: str) -> Literal["aarch64"] | None:
    """Return the CPU that a GPU's name implies, as "GH200" does and "H100" does not."""
    words = re.split(r"[\s_-]+", text.lower())
    is_arm = parse_gpu(text) in gpus.ARM_CAPABILITIES or any(name in words for name in gpus.ARM_NAMES)
    return "aarch64" if is_arm else None


def nvcc_archs(cuda: str) -> list[str]:
    rows = [row for since, row in gpus.NVCC_ARCHS.items() if since <= numbers(cuda)]
    return rows[-1].split() if rows else []


def cudas_for(arch: str) -> str:
    """Say which versions of nvcc compile for an architecture, as in "12.8 to 12.9". It is empty if none does."""
    knowing = [f"{major}.{minor}" for (major, minor), row in gpus.NVCC_ARCHS.items() if arch in row.split()]
    if not knowing:
        return ""
    is_current = arch in gpus.NVCC_ARCHS[max(gpus.NVCC_ARCHS)].split()
    return f"{knowing[0]} or later" if is_current else f"{knowing[0]} to {knowing[-1]}"
