"""Matches the capabilities that build.toml lists for a kernel with the architectures of a wheel."""

from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.model.arch import capability_of, loaded_on, nvcc_archs, ptx_runs_on, sass_runs_on, sorted_archs
from kbuild.model.build_toml import BuildToml, CudaKernel
from kbuild.model.gpus import Capability


@dataclass(frozen=True)
class Target:
    """What one of nvcc's -gencode options asks for."""

    virtual: str  # The source is compiled as this architecture.
    real: str | None  # The result is assembled for this one. If it is None, the result is kept as PTX.

    @property
    def option(self) -> str:
        code = f"sm_{self.real}" if self.real else f"compute_{self.virtual}"
        return f"-gencode=arch=compute_{self.virtual},code={code}"


def known_capabilities(kernel: CudaKernel, cuda: str) -> dict[str, bool]:
    """The kernel's architectures that this CUDA's nvcc has, each with whether it was given with +PTX."""
    known: dict[str, bool] = {}
    for capability in kernel.cuda_capabilities:
        arch = capability.removesuffix("+PTX").replace(".", "")
        if arch in nvcc_archs(cuda):
            known[arch] = known.get(arch, False) or capability.endswith("+PTX")
    return known


def targets_of(kernel: CudaKernel, archs: Sequence[str], ptx: Sequence[str], cuda: str) -> list[Target]:
    """What to compile a kernel for in a wheel with these architectures. It is empty if the kernel is for other GPUs."""
    if not kernel.cuda_capabilities:
        return [*(Target(arch, arch) for arch in archs), *(Target(arch, None) for arch in ptx)]
    listed = known_capabilities(kernel, cuda)
    targets: list[Target] = []
    for gpu in _gpus_of(archs, cuda):
        # A GPU that the wheel is named for gets the code that fits it best. The others get any that runs.
        if gpu in map(capability_of, archs) or not loaded_on(gpu, sass_of(targets)):
            targets += _targets_for_gpu(listed, gpu)
    for wanted in ptx:
        if fitting := loaded_on(capability_of(wanted), (), listed):
            targets.append(Target(fitting, None))
    return list(dict.fromkeys(targets))


def sass_of(targets: Sequence[Target]) -> tuple[str, ...]:
    return sorted_archs(target.real for target in targets if target.real)


def served_archs(build: BuildToml, archs: Sequence[str], cuda: str) -> tuple[str, ...]:
    """Return these architectures if the project has code for all their GPUs, and otherwise those that it does have."""
    targets = []
    for kernel in build.kernels_for(cuda).values():
        if any(name.endswith(".cu") for name in kernel.src):
            targets += targets_of(kernel, archs, (), cuda)
    held = sass_of(targets)
    served = []
    for arch in archs:
        if all(loaded_on(gpu, held) for gpu in _gpus_of([arch], cuda)):
            served.append(arch)
        else:
            served += [other for other in held if sass_runs_on(arch, capability_of(other))]
    return sorted_archs(served)


def _gpus_of(archs: Sequence[str], cuda: str) -> list[Capability]:
    """The GPUs that this CUDA knows, and that code for these architectures runs on."""
    gpus = sorted(set(map(capability_of, [*nvcc_archs(cuda), *archs])))
    return [gpu for gpu in gpus if loaded_on(gpu, archs)]


def _targets_for_gpu(listed: dict[str, bool], gpu: Capability) -> list[Target]:
    if arch := loaded_on(gpu, listed):
        return [Target(arch, arch)]
    # The driver would compile this PTX at the first call. kbuild's wheels hold that code ready-made.
    portable = [arch for arch, has_ptx in listed.items() if has_ptx and ptx_runs_on(arch, gpu)]
    return [Target(sorted_archs(portable)[-1], f"{gpu[0]}{gpu[1]}")] if portable else []
