"""Checks turn facts about a wheel into findings. They start no process but the demangler."""

from collections.abc import Callable, Iterator

from kbuild.checks import contents, gpu_code, loading, platform, python_abi, torch_abi
from kbuild.checks.subject import Subject
from kbuild.model.findings import Finding

CHECKS: tuple[Callable[[Subject], Iterator[Finding]], ...] = (
    contents.record,
    contents.metadata,
    contents.recipe_limits,
    platform.tags,
    platform.symbol_versions,
    platform.undeclared_libraries,
    python_abi.abi3,
    python_abi.module_tags,
    loading.damage,
    loading.exec_stack,
    loading.search_paths,
    loading.bundled_runtime,
    loading.underlinked,
    torch_abi.claims,
    torch_abi.against_target,
    torch_abi.pin,
    gpu_code.cuda_major,
    gpu_code.missing_sm,
    gpu_code.partial_sm,
)


def run_checks(subject: Subject) -> list[Finding]:
    found = [*contents.archive(subject), *contents.manifest(subject)]
    if subject.facts.opened:
        found += [finding for check in CHECKS for finding in check(subject)]
    return found
