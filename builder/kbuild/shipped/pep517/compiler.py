"""Stands in for nvcc, cc and c++ in a project's own build: `compiler.py NAME ARGS...`.

It gives nvcc the cell's architectures whatever the project asked for, keeps facts about this machine out of the
output, and sends each compile through kbuild's launcher.
"""

import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

_INSIDE = "KBUILD_INSIDE_COMPILER"  # nvcc calls the host compiler, and those calls must pass unchanged.
_ARCH_OPTIONS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_FOR_ANOTHER_TOOL = ("-X", "--compiler-options", "--ptxas-options", "--linker-options")
_COMPILES = {"-c", "--compile", "-dc", "--device-c", "-dw", "--device-w"}
_NO_CODE = {"-E", "--preprocess", "-M", "--generate-dependencies", "-MM", "-S", "-fsyntax-only"}
_ONE_ARCHITECTURE = {"-ptx", "--ptx", "-cubin", "--cubin", "-optix-ir"}
_DEVICE_ONLY = {"-dlink", "--device-link", "-fatbin", "--fatbin", "-lib", "--lib"}
_LTO = {"-dlto", "--dlink-time-opt"}
_SOURCE = re.compile(r"[^-].*\.(cu|c|cc|cpp|cxx|c\+\+|C)", re.S)
_INPUT = re.compile(rf"{_SOURCE.pattern}|[^-].*\.(o|a|so|obj)|@.+", re.S)
_NATIVE = re.compile(r"-m(arch|tune|cpu)=native")
_TORCH_LIBRARY = re.compile(r"-l(torch|c10)|.*/lib(torch|c10)\w*\.so$")
# GCC uses a precompiled header only for the first thing in a file.
_STARTS_WITH_TORCH = re.compile(rb"(?:\s|//[^\n]*\n|/\*(?:(?!\*/).)*\*/)*#\s*include\s*<torch/extension\.h>", re.S)
# Build folders are named after the Python, which must not keep the cells of several Pythons from sharing their steps.
_PYTHON_TAG = re.compile(r"(cpython-|cp|python)3\.?\d+t?")
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|/CompilerId|meson-private")  # Build systems try out compilers there.


def split_off(args: list[str], options: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the other arguments, and the values of these options, whether they follow `=` or stand alone."""
    others = []
    values = []
    words = iter(args)
    for word in words:
        name, equals, value = word.partition("=")
        if name in options:
            values.append(value if equals else next(words, ""))
        elif name.startswith(_FOR_ANOTHER_TOOL) and not equals:
            others += [word, *itertools.islice(words, 1)]
        else:
            others.append(word)
    return others, values


def with_indirect_options(args: list[str]) -> Iterator[str]:
    """nvcc also takes options from files and from two variables."""
    before = shlex.split(os.environ.pop("NVCC_PREPEND_FLAGS", ""))
    words = iter([*before, *args, *shlex.split(os.environ.pop("NVCC_APPEND_FLAGS", ""))])
    for word in words:
        name, equals, value = word.partition("=")
        if name in ("--options-file", "-optf"):
            for file in (value if equals else next(words, "")).split(","):
                yield from shlex.split(Path(file).read_text())
        else:
            yield word


def without_python_version(word: str, settings: Settings) -> str:
    """Follow a path into the virtual environment to the package itself, whose path is the same for every Python.

    The preprocessed text names each header, so the cells of several Pythons could otherwise not share their steps.
    """
    found = re.fullmatch(rf"(-I|-isystem=?)?({re.escape(settings['tools'])}/venv/lib/.*)", word)
    return (found[1] or "") + os.path.realpath(found[2]) if found else word


def only_source(args: list[str]) -> str | None:
    operands = [word for before, word in itertools.pairwise(["", *args]) if before not in ("-include", "-o")]
    sources = list(filter(_SOURCE.fullmatch, operands))
    return sources[0] if len(sources) == 1 else None


def for_nvcc(args: list[str], settings: Settings, source: str | None, output: str) -> list[str]:
    """Replace the architectures, leave the threads to the launcher, and give the file reproducible names."""
    args, asked = split_off(args, _ARCH_OPTIONS)
    args = [word for word in split_off(args, ("-t", "--threads"))[0] if not re.fullmatch(r"-t\d+", word)]
    name = re.sub(r"[^A-Za-z0-9_./+-]", "_", os.path.relpath(source, settings["src"])) if source else ""
    targets = settings["source_targets"].get(name, settings["targets"])
    code = "sm"
    if _COMPILES & set(args) and (_LTO & set(args) or "lto_" in "".join(asked)):
        args = [word for word in args if word not in _LTO]
        code = "lto"
    args += [f"-gencode=arch=compute_{arch},code={code}_{arch}" for arch in targets["sass"]]
    args += [f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in targets["ptx"]]
    if source and _COMPILES & set(args):
        unit = "kbuild_" + hashlib.sha256(f"{name} {_PYTHON_TAG.sub('', output)}".encode()).hexdigest()[:32]
        args += [f"-Xfatbin=--ident={name}", f"--pre-include={settings['tools']}/unit.h", f"-DKBUILD_UNIT={unit}"]
    return args


def for_one_pass(args: list[str], settings: Settings) -> list[str]:
    """A project that makes a cubin or PTX for a named architecture chooses among them itself, so that one stays."""
    others, asked = split_off(args, _ARCH_OPTIONS)
    if _ONE_ARCHITECTURE & set(args) and asked and "native" not in asked:
        return args
    arch = settings["targets"]["sass"][0]
    code = "compute" if {"-ptx", "--ptx"} & set(args) else "sm"
    return [*others, f"-gencode=arch=compute_{arch},code={code}_{arch}"]


def for_compile(args: list[str], settings: Settings, source: str) -> list[str]:
    """The launcher needs the source right after `-c`."""
    relocatable = ["-rdc=true"] if {"-dc", "--device-c"} & set(args) else []
    args = [word for word in args if word != source and word not in _COMPILES]
    if target := settings.get("torch_target"):
        own = [word.partition("=")[2].rstrip("ULul") for word in args if word.startswith("-DTORCH_TARGET_VERSION=")]
        if any(re.fullmatch(r"0x[0-9a-fA-F]+", version) and int(version, 16) > int(target, 16) for version in own):
            sys.exit("error: the project's TORCH_TARGET_VERSION is later than the recipe's build.torch_target")
        if not own:
            args.append(f"-DTORCH_TARGET_VERSION={target}")
    return [*args, *relocatable, "-c", os.path.abspath(source)]  # noqa: PTH100


def for_link(args: list[str], settings: Settings, is_nvcc: bool) -> list[str]:
    # libtorch_cpu exports some of libstdc++'s symbols without versions, so libstdc++ must come first.
    if torch_library := next(filter(_TORCH_LIBRARY.match, args), None):
        args.insert(args.index(torch_library), "-lstdc++")
    if settings["profile"] == "debug":
        args = [word for word in args if word not in ("-s", "-Wl,-s", "-Wl,-S", "-Wl,--strip-all", "-Wl,--strip-debug")]
    linker = "-Xlinker=" if is_nvcc else "-Wl,"
    folders = [f"-L{folder}" for folder in settings["libraries"]]
    return [f"{linker}-z,noexecstack", *args, f"{linker}--build-id=0x{settings['build_id']}", *folders]


def command(name: str, real: str, args: list[str], settings: Settings) -> list[str]:
    """Return the command to run in place of the project's. `real` is the path of the compiler called `name`."""
    is_nvcc = name == "nvcc"
    args = list(with_indirect_options(args) if is_nvcc else args)
    if not any(map(_INPUT.fullmatch, args)):
        return [real, *args]
    if any(map(_NATIVE.search, args)):
        # The flag may be part of a list for -Xcompiler, so one that changes nothing takes its place.
        args = [_NATIVE.sub("-fdiagnostics-color=never", word) for word in args]
        with Path(settings["build"], "notes.txt").open("a") as notes:
            notes.write("-march=native and its like were dropped, because the wheel must run on other CPUs\n")
    args = [without_python_version(word, settings) for word in args]
    for folder in settings["includes"]:
        args += ["-isystem", folder]
    if is_nvcc and settings["hermetic"]:  # The sandbox has one host compiler, which nvcc finds by itself.
        args = split_off(args, ("-ccbin", "--compiler-bindir"))[0]
    if (_NO_CODE | _ONE_ARCHITECTURE) & set(args):
        return [real, *(for_one_pass(args, settings) if is_nvcc else args)]
    source = only_source(args)
    output = next(iter(split_off(args, ("-o", "--output-file"))[1]), "")
    is_probe = _PROBE.search(f"{Path.cwd()}/{output}")
    if is_nvcc:
        args = for_nvcc(args, settings, None if is_probe else source, output)
        if is_probe and source and "CompilerId" not in source:
            args.append(f"--pre-include={Path(__file__).with_name('probe.h')}")
    if not (_COMPILES | _DEVICE_ONLY) & set(args):
        return [real, *for_link(args, settings, is_nvcc)]
    if not (_COMPILES & set(args) and source and output) or is_probe:
        return [real, *args]
    if "KBUILD_STOP_AT_COMPILE" in os.environ:
        Path(settings["build"], "stopped").touch()
        sys.exit("kbuild has seen all that it needs for the lock")
    path = Path(source)
    if settings["run"] and not is_nvcc and path.is_file() and _STARTS_WITH_TORCH.match(path.read_bytes()):
        os.environ["KBUILD_COMPILE_PREFIX"] = f"{sys.executable} -I -S {Path(__file__).with_name('pch.py')}"
    launcher = [f"{settings['tools']}/launch", settings["tools"]]
    return [*launcher, real, *for_compile(args, settings, source)]


def main() -> None:
    name, *args = sys.argv[1:]
    settings = json.loads(Path(__file__).with_name("settings.json").read_text())
    path = os.pathsep.join(folder for folder in os.get_exec_path() if not folder.startswith(f"{settings['tools']}/"))
    real = (name == "nvcc" and settings["nvcc"]) or shutil.which(name, path=path) or sys.exit(f"{name}: not found")
    argv = [real, *args] if _INSIDE in os.environ else command(name, real, args, settings)
    os.execve(argv[0], argv, {**os.environ, _INSIDE: "1", "PATH": path})


if __name__ == "__main__":
    main()
