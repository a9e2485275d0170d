"""Checks that the wheel holds GPU code for the GPUs, and from the CUDA version, that it is meant for."""

from collections.abc import Iterator, Sequence

from kbuild.checks.coverage import built_with, coverage, fatbins_for, may_run_unlisted, needed_runtime, runs_on
from kbuild.checks.subject import Subject
from kbuild.model.arch import capability_of, gpu_name, parse_gpu
from kbuild.model.binaries import Fatbin, Library, fatbins_of, held_archs, targets
from kbuild.model.findings import Finding, finding, some
from kbuild.model.gpus import Gpu
from kbuild.model.versions import major

CUDA_FIX = "build it with the CUDA major of the target's torch, and label it so."


def describe_code(libraries: Sequence[Library]) -> str:
    return some(targets(fatbins_of(libraries)), 12) or "no GPU code at all"


def missing_sm_fix(gpu: Gpu) -> str:
    if isinstance(gpu, str):
        return f"compile with --offload-arch={gpu}."
    return f"compile for it: kbuild build --sm {gpu[0]}{gpu[1]}, or add {gpu[0]}.{gpu[1]} to TORCH_CUDA_ARCH_LIST."


def check_cuda_major(subject: Subject) -> Iterator[Finding]:
    claimed = subject.claimed_cuda
    in_environment = subject.site.is_environment
    # In an environment, only the packages that use torch must share its CUDA, and a wrong label stops nothing.
    shares_cuda = subject.uses_torch and not subject.is_torch if in_environment else not subject.without_torch
    torch = subject.torch.build if subject.torch and shares_cuda else None
    promised = None if in_environment else claimed or subject.named_cuda
    for group in subject.alternatives:
        built = {library.member: cuda for library in group if library.loadable and (cuda := built_with(library))}
        if promised and built and not _keeps_promise(major(promised), set(built.values()), labelled=bool(claimed)):
            member, cuda = min(built.items())
            message = f"it needs CUDA {cuda}, and the wheel is labelled {promised}"
            yield finding("cuda-mismatch", member, message, CUDA_FIX)
        needs = {library.member: cuda for library in group if (cuda := needed_runtime(subject, library))}
        if torch and torch.cuda and needs and major(torch.cuda) not in needs.values():
            member, cuda = min(needs.items())
            message = f"it needs the libraries of CUDA {cuda}, and torch {torch.version} brings {torch.cuda}"
            yield finding("cuda-mismatch", member, message, CUDA_FIX)
    if claimed and torch and not in_environment and (torch.cuda is None or major(torch.cuda) != major(claimed)):
        message = f"the wheel is labelled CUDA {claimed}, and torch {torch.version} is for {torch.cuda or 'no CUDA'}"
        yield finding("cuda-mismatch", None, message, CUDA_FIX)


def _keeps_promise(cuda: int, built_with: set[int], *, labelled: bool) -> bool:
    """A project that is only named for a CUDA may also hold code that an earlier one compiled."""
    return cuda in built_with if labelled else min(built_with) <= cuda


def check_missing_sm(subject: Subject) -> Iterator[Finding]:
    """Only SASS satisfies a claim, because the driver would have to compile PTX at every start."""
    libraries = subject.facts.libraries
    if any(library.unreadable for library in libraries):
        return  # The verdict is "unknown" already, and the code may be in the part that was not read.
    if subject.lacks_device_link:
        return
    absent = _absent_archs(subject)
    lacking: dict[str, Gpu] = {}
    for gpu in subject.claimed_gpus:
        if gpu not in absent.values() and not any(coverage(subject, library, gpu).native for library in libraries):
            lacking[gpu_name(gpu)] = gpu
    holders = [library.member for library in libraries if library.fatbins]
    for name, gpu in (lacking | absent).items():
        message = f"the wheel is meant for {name}, and holds {describe_code(libraries)}"
        yield finding("missing-sm", holders[0] if len(holders) == 1 else None, message, missing_sm_fix(gpu))


def _absent_archs(subject: Subject) -> dict[str, Gpu]:
    """kbuild's own wheels must hold exactly what was asked for. sm_90 code runs on Hopper, but it is not sm_90a."""
    stamp = subject.facts.stamp
    fatbins = fatbins_of(subject.facts.libraries)
    if stamp is None or all(fatbin.source in stamp.source_archs for fatbin in fatbins):
        return {}
    held = held_archs(fatbins, "sass")
    return {f"sm_{arch}": capability_of(arch) for arch in stamp.archs if arch not in held}


def check_partial_sm(subject: Subject) -> Iterator[Finding]:
    fleet_gpus = (parse_gpu(machine.gpu) for machine in subject.machines.values())
    asked = list(dict.fromkeys([*subject.claimed_gpus, *filter(None, fleet_gpus)]))
    served = [gpu for gpu in asked if runs_on(subject, subject.facts.libraries, gpu)]
    for group in subject.alternatives:
        # If an alternative serves a GPU, the package does not load this library there, so its gaps do not matter.
        unserved = [gpu for gpu in served if not runs_on(subject, group, gpu)]
        for library in group:
            if library.loadable:
                yield from _gaps(subject, library, asked, unserved)


def _gaps(subject: Subject, library: Library, asked: list[Gpu], unserved: list[Gpu]) -> Iterator[Finding]:
    with_kernels = [fatbin for fatbin in library.fatbins if not fatbin.empty]
    own: list[Gpu] = [*map(capability_of, held_archs(with_kernels, "sass")), *held_archs(with_kernels, "gfx")]
    lacking: dict[Fatbin, list[str]] = {}
    gaps = []
    for gpu in dict.fromkeys(own + asked):
        covered = coverage(subject, library, gpu)
        if covered.gaps and (covered.images or gpu in unserved) and not may_run_unlisted(library, gpu):
            gaps.append(f"{gpu_name(gpu)} ({len(covered.gaps)} of {len(fatbins_for(library, gpu))})")
            for fatbin in covered.gaps:
                lacking.setdefault(fatbin, []).append(gpu_name(gpu))
    if listed := ", ".join(gaps):
        message = f'some of its fatbins have no code for {listed}: "no kernel image" if they are launched there'
        fix = "compile every source for every SM. Where that is meant, say so: kbuild_sources(... SM ...), or a waiver."
        items = [f"{_fatbin_name(fatbin)} lacks {', '.join(missed)}" for fatbin, missed in lacking.items()]
        yield finding("partial-sm", library.member, message, fix, items)


def check_debug_code(subject: Subject) -> Iterator[Finding]:
    for library in subject.facts.libraries:
        debugged = [fatbin for fatbin in library.fatbins if any(image.debug for image in fatbin.images)]
        if names := [_fatbin_name(fatbin) for fatbin in debugged if not fatbin.empty]:
            message = "it holds GPU code that was built with -G, which turns optimisation off"
            fix = "build it without -G or --device-debug. -lineinfo gives profilers their lines, and slows nothing."
            yield finding("debug-code", library.member, message, fix, names)


def _fatbin_name(fatbin: Fatbin) -> str:
    kernel = f" with {fatbin.kernel}" if fatbin.kernel else ""
    return fatbin.source or f"the fatbin at {fatbin.offset:#x}{kernel}"
