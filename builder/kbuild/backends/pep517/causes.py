"""Explains the failures that only a project's own build can have."""

import re

from packaging.utils import canonicalize_name

from kbuild.backends.causes import Cause, cmake_error, explained_failure
from kbuild.errors import FailedError, KbuildError
from kbuild.model.findings import some
from kbuild.model.wheel_facts import WheelFacts
from kbuild.recipe.survey import PACKAGE_OF, cuda_switches
from kbuild.workspace.job import Job
from kbuild.workspace.supervise import BuildFailure
from kbuild.workspace.workspace import Workspace

_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# This matches only exceptions, because torch warns in the same words when there is no numpy.
_MISSING_MODULE = re.compile(
    r"^(?:ModuleNotFoundError|ImportError): No module named '?(\w+)"
    r"|^[\w.]*PackageNotFoundError: No package metadata was found for (\S+)",
    re.M,
)
_TOO_NEW_FOR_THE_GPU = re.compile(r"not supported on \.target|requires \.target|cannot be compiled for architecture")


def explain(workspace: Workspace, failure: BuildFailure) -> KbuildError:
    source = failure.source
    output = failure.message if source else own_error(failure.log)
    message = f"{source} did not compile" if source else "the project's own build failed"
    return explained_failure(workspace, message, output, failure.log, cause_of(workspace.job, source, output))


def own_error(log: str) -> str:
    """Return the error that stopped the build. Earlier ones, which the project caught and printed, are left out."""
    if found := cmake_error(log):
        return found
    before, *traces = log.split(_TRACEBACK)
    if not traces:
        return "\n".join(log.splitlines()[-20:])
    chain = [traces.pop()]
    while traces and any(words in traces[-1] for words in _CHAINED):
        chain.insert(0, traces.pop())
    lines = [line for trace in chain for line in (_TRACEBACK + trace).strip().splitlines()[-12:]]
    if re.search(r"CalledProcessError|Error: command", chain[0]):
        # A program that setup.py ran has given the reason before the traceback.
        lines = (traces[-1] if traces else before).splitlines()[-12:] + lines
    return "\n".join(lines)


def cause_of(job: Job, source: str, output: str) -> Cause | None:
    """`source` is the file that did not compile, if there is one."""
    if source:
        fix = f'if it is for some GPUs only, say so in build.source_sm: "{source}" = ["90a"]'
        return ("", fix) if _TOO_NEW_FOR_THE_GPU.search(output) else None
    if module := _missing_module(job, output):
        package = PACKAGE_OF.get(module, module)
        fix = f'add the package that has it to build.requires: requires = ["{package}"]'
        if not job.hermetic:
            fix = f"install {package} for the interpreter of --python"
        return f"the build needs the Python module {module}, which is not among its requirements", fix
    if re.search(r"setuptools.scm was unable to detect version", output):
        return "the project takes its version from git, and is in no checkout", "give it with --set-version"
    if "not a git repository" in output and re.search(r"CalledProcessError: Command '[\[(]?'?git\b", output):
        fix = "give it the answer through a variable or a file, as its source distribution would"
        return "the project asks git, and the build sees no repository: a wheel may not depend on history", fix
    return None


def _missing_module(job: Job, output: str) -> str | None:
    """The last module that could not be imported, unless it is one of the project's own."""
    found = _MISSING_MODULE.findall(output)
    if not found:
        return None
    module = "".join(found[-1])
    own = re.compile(rf"(^|/){re.escape(module)}(\.py$|/)")
    return None if any(map(own.search, job.sources.files)) else module


def check_gpu_code(workspace: Workspace, wheel: WheelFacts) -> None:
    """The gate would report missing-sm for a wheel with no GPU code, but there are two likelier causes."""
    job = workspace.job
    if not job.cell.archs:
        return
    has_kernels = any(not fatbin.empty for library in wheel.libraries for fatbin in library.fatbins)
    if not has_kernels and not any(library.unreadable for library in wheel.libraries):
        fix = 'if it compiles its kernels at run time, set build.gpu_code = "jit". If not, turn on its switch for CUDA'
        if any(canonicalize_name(wanted.name) == "tilelang" for wanted in job.project.declared.dependencies):
            fix = f"to compile its TileLang kernels, name a list of them in tilelang.specialisations. Otherwise, {fix}"
        for table, names in cuda_switches(job.project.folder).items():
            if unset := [name for name in names if name not in getattr(job.recipe.build, table)]:
                fix += f". It reads {some(unset, 6)}, which build.{table} can set"
        raise FailedError("the project built with no GPU code, so no wheel was written", fix=fix)
    for library in wheel.libraries:
        # Architectures that nobody asked for only cost space.
        if extra := [f"sm_{arch}" for arch in library.archs("sass") if arch not in job.cell.archs]:
            workspace.warn(f"{library.member} also holds {some(extra)}, prebuilt or named by the project for a cubin")
