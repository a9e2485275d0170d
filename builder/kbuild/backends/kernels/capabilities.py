"""Matches the capabilities that build.toml lists for a kernel with the architectures of a wheel.

A kernel is compiled as a capability that it lists, so it sees the __CUDA_ARCH__ that its author chose. The result is
assembled for the wheel's own architecture, because receipts and a store's choice of wheel go by those.
"""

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
    targets = [Target(virtual, arch) for arch in archs if (virtual := _virtual_for(kernel, arch, cuda))]
    return targets + [Target(arch, None) for arch in ptx if _virtual_for(kernel, arch, cuda)]


def sass_of(targets: Sequence[Target]) -> tuple[str, ...]:
    return sorted_archs(target.real for target in targets if target.real)


def fitting_archs(build: BuildToml, archs: Sequence[str], cuda: str) -> tuple[str, ...]:
    """Change a family's architectures as little as it takes for each of its GPUs to get every kernel that is for it.

    A GPU that no kernel is for is dropped. If a kernel lists 10.0a, for example, 100f becomes 100a and perhaps 103a.
    """
    kernels = [kernel for kernel in build.kernels_for(cuda).values() if kernel.has_gpu_code]
    fitting: list[str] = []
    for arch in archs:
        gpus = [gpu for gpu in _known_gpus(archs, cuda) if loaded_on(gpu, archs) == arch]
        if all(_serves(kernels, arch, gpu, cuda) for gpu in gpus):
            fitting.append(arch)
            continue
        for gpu in gpus:
            number = f"{gpu[0]}{gpu[1]}"
            # Beside an architecture with a suffix, a plain one would take GPUs that it was not chosen for.
            own = [f"{number}a"] if not arch.isdigit() else [number, f"{number}a"]
            for choice in filter(None, (loaded_on(gpu, fitting), *own)):
                if _serves(kernels, choice, gpu, cuda):
                    fitting.append(choice)
                    break
    return sorted_archs(fitting)


def _known_gpus(archs: Sequence[str], cuda: str) -> list[Capability]:
    return sorted(set(map(capability_of, [*nvcc_archs(cuda), *archs])))


def _serves(kernels: list[CudaKernel], arch: str, gpu: Capability, cuda: str) -> bool:
    """Whether some kernels are for this GPU, and all of those can be compiled for the architecture."""
    wanted = [kernel for kernel in kernels if not kernel.cuda_capabilities or _listed_for(kernel, gpu, cuda)]
    return bool(wanted) and all(_virtual_for(kernel, arch, cuda) for kernel in wanted)


def _listed_for(kernel: CudaKernel, gpu: Capability, cuda: str) -> tuple[str, ...]:
    """The kernel's capabilities whose code would run on this GPU."""
    fitting = []
    for arch, has_ptx in known_capabilities(kernel, cuda).items():
        if sass_runs_on(arch, gpu) or (has_ptx and ptx_runs_on(arch, gpu)):
            fitting.append(arch)
    return sorted_archs(fitting)


def _virtual_for(kernel: CudaKernel, arch: str, cuda: str) -> str | None:
    """The kernel's newest capability whose code can be assembled for one of the wheel's architectures."""
    if not kernel.cuda_capabilities:
        return arch
    for listed in reversed(_listed_for(kernel, capability_of(arch), cuda)):
        if arch.endswith("f") and capability_of(listed)[0] != capability_of(arch)[0]:
            return arch.removesuffix("f")  # nvcc assembles no older generation's PTX for a family.
        # Code for one GPU or one family needs an architecture that has its extra instructions too.
        if listed.isdigit() or listed == arch or (listed.endswith("f") and not arch.isdigit()):
            return listed
    return None
