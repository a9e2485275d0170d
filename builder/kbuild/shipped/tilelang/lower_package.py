"""Runs a package's list of specialisations, and lowers each call in it as TileLang's JIT would, short of compiling.

The results have the forms of `Listed` and `LoweredCall` in `kbuild.model.tilelang`.
"""

import collections
import functools
import hashlib
import json
import runpy
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.contrib import nvcc
from tilelang.jit import JITImpl
from tvm_ffi.serialization import to_json_graph_str

from .calls import Call, Indescribable, function_of, is_autotuned
from .describe import describe_entry
from .device import Device, fake_device
from .forks import Forks, Unsupported, Work, watch_reads

_PLACEHOLDER = b"kbuild compiles this later"
_LEAVE_OUT = "leave it out of the list, and it will use the JIT"


@dataclass(frozen=True)
class Listed:
    call: Call
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def run_list(path: str, stage: Path) -> list[Listed]:
    """Run the file with factories that only note their calls."""
    listed = []

    def note(factory: Any, /, *args: Any, **kwargs: Any) -> None:
        call = Call.of(factory, args, kwargs)
        check_listable(call, stage)
        listed.append(Listed(call, args, kwargs))

    JITImpl.__call__ = JITImpl.compile = note
    AutoTuneImpl.__call__ = lambda tuner, /, *args, **kwargs: refuse_autotuned(tuner.jit_impl)
    runpy.run_path(path, run_name="__main__")
    return listed


def refuse_autotuned(factory: Any) -> None:
    raise Unsupported(f"{function_of(factory).__qualname__} is autotuned, which needs a GPU", _LEAVE_OUT)


def file_of(call: Call) -> Path:
    return Path(function_of(call.factory).__code__.co_filename)


def package_of(call: Call, stage: Path) -> str | None:
    """Return the outermost folder with an __init__.py that holds the factory. Every import of it passes there."""
    if file_of(call).is_relative_to(stage):
        for folder in reversed(file_of(call).relative_to(stage).parents[:-1]):
            if (stage / folder / "__init__.py").is_file():
                return str(folder)
    return None


def check_listable(call: Call, stage: Path) -> None:
    factory = call.factory
    if is_autotuned(factory):
        refuse_autotuned(factory)
    if package_of(call, stage) is None:
        raise Unsupported(f"{call.module}.{call.name} is not in a package of the project's wheel", _LEAVE_OUT)
    if factory.target not in (None, "auto", "cuda") or factory.execution_backend not in (None, "auto", "tvm_ffi"):
        raise Unsupported(f"{call.name} chooses its own target or execution_backend", _LEAVE_OUT)
    try:
        _ = call.key
    except Indescribable as error:
        fix = "pass numbers, strings, None, dtypes, enums, and tuples or dataclasses of those"
        raise Unsupported(
            f"{call.name} is called with arguments that cannot be recognised later: {error}", fix
        ) from None


def fixed_sizes(listed: Listed) -> list[tuple[str, str, int, int]]:
    """In the eager style, each T.const takes its value from a size or stride of a tensor."""
    function = listed.call.factory.func
    key, _, _ = function._parse_phase1_key(*listed.args, **listed.kwargs)
    sizes = []
    for operand, kind, axis, name in (function.p1_cache[key].matcher or {}).values():
        if name not in listed.call.named:
            size = listed.call.measure(operand, kind, axis)
            if size is None:
                raise Unsupported(f"{operand} is not a torch tensor", 'pass torch.empty(SHAPE, device="meta")')
            sizes.append((operand, kind, axis, size))
    return sorted(sizes)


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@dataclass(frozen=True)
class Lowering:
    request: dict[str, Any]
    device: Device
    opened: set[Path]

    def identify(self, listed: Listed) -> dict[str, Any]:
        """Call the factory. The digest covers all that can change the lowered kernel, so it is the cache's key."""
        call = listed.call
        function = call.factory.get_tir(*listed.args, **listed.kwargs)
        sizes = fixed_sizes(listed)
        own = tuple(self.request["own_folders"])
        read = {}
        for path in sorted(self.opened):
            # The list matters only through the prim_func, so a new line in it leaves the other kernels in the cache.
            if str(path).startswith(own) and str(path) != self.request["list"] and path.is_file():
                read[str(path)] = hashlib.sha256(path.read_bytes()).hexdigest()
        asked = self.device.was_asked_for_sm_count
        return {
            "key": call.key,
            "text": call.text,
            "name": function_of(call.factory).__name__,
            "file": str(file_of(call).relative_to(self.request["stage"])),
            "package": package_of(call, Path(self.request["stage"])),
            "eager": call.factory.mode == "eager",
            "sizes": sizes,
            "digest": digest_of(call.key, sizes, function.script(show_meta=True), read, asked),
        }

    def lower(self, listed: Listed) -> dict[str, Any]:
        factory = listed.call.factory
        function = factory.get_tir(*listed.args, **listed.kwargs)
        # A wheel's tests and comparisons know kernels by their names, so each specialisation needs its own.
        label = digest_of(listed.call.key, fixed_sizes(listed))[:12]
        function = function.with_attr("global_symbol", f"{function.attrs['global_symbol']}_{label}")
        compiles = []

        def note_compile(code: str, *_: Any, options: list[str], **__: Any) -> bytearray:
            compiles.append((str(code), options))
            return bytearray(_PLACEHOLDER)

        nvcc.compile_cuda = note_compile
        kernel = tilelang.compile(
            function,
            out_idx=factory.out_idx,
            execution_backend="tvm_ffi",
            target=tvm.target.Target.current(),
            pass_configs=factory.pass_configs,
            compile_flags=factory.compile_flags,
        )
        if len(compiles) != 1:
            raise Unsupported("TileLang does not compile it with one call of nvcc", _LEAVE_OUT)
        ((source, flags),) = compiles
        host = kernel.artifact.rt_mod
        entries = map(describe_entry, kernel.artifact.device_mod.functions.values())
        return {
            "label": label,
            "source": source,
            "flags": flags,
            "host_source": str(host.inspect_source()),
            "host_includes": tvm.libinfo.find_include_path(),
            "module_header": module_header(host).hex(),
            "signature": signature_of(function),
            "outputs": [int(position) for position in kernel.adapter.result_idx],
            "shared_memory": max(entry["shared_memory"] for entry in entries),
            "uses_sm_count": self.device.was_asked_for_sm_count,
        }


def signature_of(function: Any) -> str:
    """Return the prim_func without its body, which is slow to load and is not needed for a launch."""
    empty = tvm.tirx.PrimFunc(
        function.params, tvm.tirx.Evaluate(0), function.ret_type, function.buffer_map, function.attrs
    )
    return str(to_json_graph_str(empty))


def module_header(host: Any) -> bytes:
    """TVM saves a CUDA module as a table of its kernels, followed by the code with its length. Return the table."""

    def sized(data: bytes) -> bytes:
        return struct.pack("<Q", len(data)) + data

    packed = bytes(tvm.ffi.get_global_func("runtime.ModulePackImportsToTensor")(host).numpy())
    _, _, module = packed.partition(sized(b"cuda"))
    header = module[struct.calcsize("<Q") :].removesuffix(sized(_PLACEHOLDER))
    if sized(header + sized(_PLACEHOLDER)) != module:
        raise Unsupported("TileLang packs its GPU code in a form that kbuild does not know", _LEAVE_OUT)
    return header


def one_of_each_first(works: list[tuple[str, Work]]) -> list[Work]:
    """Order the work so that every factory is tried before any is tried again. A broken one then fails early."""
    seen: collections.Counter[str] = collections.Counter()
    ranked = []
    for factory, work in works:
        ranked.append((seen[factory], work))
        seen[factory] += 1
    return [work for _, work in sorted(ranked, key=lambda pair: pair[0])]


def main(request: dict[str, Any], forks: Forks) -> None:
    lowering = Lowering(request, fake_device(request), watch_reads())
    # The package comes from the wheel that its own build made, which may hold generated files.
    sys.path[:0] = [request["stage"]]
    sys.path.append(str(Path(request["list"]).parent))
    with tvm.target.Target({"kind": "cuda", "arch": f"sm_{request['arch']}"}):
        calls = forks.attempt("", functools.partial(run_list, request["list"], Path(request["stage"])))
        works = [
            Work(f"traced{index}", listed.call.text, functools.partial(lowering.identify, listed))
            for index, listed in enumerate(calls)
        ]
        forks.run(works)
        identities = [forks.read(work.name) for work in works]
        forks.write("listed", identities)
        missing = {}
        for listed, identity in zip(calls, identities, strict=True):
            if identity["digest"] not in request["cached"]:
                work = Work(identity["digest"], identity["text"], functools.partial(lowering.lower, listed))
                missing[identity["digest"]] = (listed.call.module + listed.call.name, work)
        forks.run(one_of_each_first(list(missing.values())), report=True)
