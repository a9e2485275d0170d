"""Makes this package's `@tilelang.jit` factories return the kernels that kbuild compiled into the wheel.

kbuild added this module, which does not need kbuild to run. KBUILD_TILELANG_JIT says what happens to a call that
was not compiled: "warn" (the default) uses TileLang's JIT after one warning, and "forbid" raises an error. With
"always", the compiled kernels are not used at all.
"""

import functools
import json
import os
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tilelang
import torch
from tilelang import tvm
from tilelang.engine.lower import extrac_params
from tilelang.jit import JITImpl
from tilelang.jit.adapter.base import CachedTextSource
from tvm_ffi.serialization import from_json_graph_str

from .calls import Call, Indescribable, function_of, is_autotuned

_FOLDER = Path(__file__).parent
_PACKAGE = __name__.rpartition(".")[0]
_INDEX = json.loads((_FOLDER / "index.json").read_text())
# A process's first target takes some milliseconds to make, which a first call should not wait for.
_TARGETS = {arch: tvm.target.Target({"kind": "cuda", "arch": f"sm_{arch}"}) for arch in _INDEX["archs"]}
_VARIABLE = "KBUILD_TILELANG_JIT"
_MOST_REMEMBERED = 4096  # In the eager style, each shape of a tensor and each value of a scalar gives another key.
_warned: set[str] = set()


class JitWarning(RuntimeWarning):
    """A kernel that the wheel does not hold is being compiled at run time."""


class JitForbiddenError(RuntimeError):
    """The wheel does not hold a kernel, and KBUILD_TILELANG_JIT forbids compiling it."""


class _NotBuilt(Exception):
    """The arguments are the call as text, and the reason why the wheel cannot serve it."""


def _policy() -> str:
    policy = os.environ.get(_VARIABLE) or "warn"
    if policy not in ("warn", "forbid", "always"):
        raise ValueError(f"{_VARIABLE} is {policy!r}. Set it to warn, forbid or always.")
    return policy


def _current_gpu() -> tuple[str | None, int | None]:
    """Return the architecture whose kernels fit the current GPU, and that GPU's number of multiprocessors."""
    if not torch.cuda.is_available():  # Nothing can be launched, but a module may call a factory when it is imported.
        return _INDEX["archs"][0], None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return _INDEX["gpus"].get(f"{gpu.major}{gpu.minor}"), gpu.multi_processor_count


def _find(call: Call) -> dict[str, Any]:
    """Return the index's entry for a call."""
    if is_autotuned(call.factory):
        raise _NotBuilt(f"{call.module}.{call.name}", "it is autotuned")
    try:
        text = call.text
        entries = _INDEX["kernels"].get(call.key, [])
    except Indescribable as error:
        raise _NotBuilt(f"{call.module}.{call.name}", str(error)) from None
    if tilelang.__version__.partition("+")[0] != _INDEX["tilelang"]:
        raise _NotBuilt(text, f"the wheel is for tilelang {_INDEX['tilelang']}, and this is {tilelang.__version__}")
    if not entries:
        raise _NotBuilt(text, "it was not among the specialisations that were built")
    arch, sm_count = _current_gpu()
    entries = [entry for entry in entries if entry["arch"] == arch]
    if not entries:
        raise _NotBuilt(text, "it was not built for this GPU's architecture")
    entry = next((entry for entry in entries if _has_sizes(call, entry)), None)
    if entry is None:
        raise _NotBuilt(text, "it was built only for tensors of other shapes or strides")
    if sm_count and entry["sm_count"] not in (None, sm_count):
        raise _NotBuilt(text, f"it was built for {entry['sm_count']} multiprocessors, and this GPU has {sm_count}")
    return dict(entry)


def _has_sizes(call: Call, entry: dict[str, Any]) -> bool:
    return all(call.measure(operand, kind, axis) == size for operand, kind, axis, size in entry["sizes"])


@functools.cache
def _load(stem: str, arch: str) -> Any:
    """Put a kernel together as TileLang does when it finds one in its own cache."""
    described = json.loads((_FOLDER / f"{stem}.json").read_text())
    function = from_json_graph_str(described["signature"])
    kernel = tilelang.JITKernel.from_database(
        func=function,
        host_kernel_source=CachedTextSource(text=""),
        device_kernel_source=CachedTextSource(text=described["source"]),
        kernel_lib_path=str(_FOLDER / f"{stem}.so"),
        params=extrac_params(function),
        target=_TARGETS[arch],
        target_host=None,
        out_idx=described["outputs"],
        execution_backend="tvm_ffi",
    )
    # The GPU code is a file of its own, so that tools which check the wheel can read it.
    code = (_FOLDER / f"{stem}.fatbin").read_bytes()
    module = bytes.fromhex(described["module_header"]) + struct.pack("<Q", len(code)) + code
    kernel.adapter.executable.import_module(tvm.ffi.get_global_func("ffi.Module.load_from_bytes.cuda")(module))
    return kernel


def _report(text: str, reason: str) -> None:
    message = f"{_PACKAGE} has no compiled kernel for {text}, because {reason}."
    fix = "To build it into the wheel, see tilelang.specialisations in kbuild's recipe."
    if _policy() == "forbid":
        raise JitForbiddenError(f"{message} {_VARIABLE}=forbid does not allow TileLang to compile it. {fix}")
    if text not in _warned:
        _warned.add(text)
        warnings.warn(f"{message} TileLang's JIT compiles it, which needs nvcc. {fix}", JitWarning, stacklevel=4)


class _Served:
    """The compiled kernels of one factory. It remembers them by their arguments, since every launch asks again."""

    def __init__(self, factory: Any) -> None:
        self.factory = factory
        self._is_own = f"{function_of(factory).__module__}.".startswith(f"{_PACKAGE}.") and _policy() != "always"
        self._found: dict[Any, tuple[Any, bool] | None] = {}

    def look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool] | None:
        """Return the kernel, and whether the factory also launches it. None stands for the JIT."""
        if not self._is_own or "__return_compile_arguments" in kwargs:
            return None
        key: Any = (args, tuple(kwargs.items()))
        if self.factory.func.tensor_args:
            key = (tuple(map(_layout, args)), tuple((name, _layout(value)) for name, value in kwargs.items()))
        try:
            return self._found[key]
        except KeyError:
            pass
        except TypeError:  # The autotuner passes a dict, which has no hash.
            key = None
        found = None
        try:
            entry = _find(Call.of(self.factory, args, kwargs))
            found = _load(entry["stem"], entry["arch"]), entry["eager"]
        except _NotBuilt as missing:
            reason = missing.args
        if found is None:
            _report(*reason)
        if key is not None:
            if len(self._found) >= _MOST_REMEMBERED:
                self._found.clear()
            self._found[key] = found
        return found


def _layout(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value


def _served(factory: Any) -> _Served:
    # Each wheel has its own attribute, since several may be imported.
    served: _Served | None = factory.__dict__.get(__name__)
    if served is None:
        served = factory.__dict__[__name__] = _Served(factory)
    return served


def _replace_call(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = _served(factory).look_up(args, kwargs)
        if found is None:
            return original(factory, *args, **kwargs)
        kernel, is_eager = found
        if not is_eager:
            return kernel
        _, operands, _ = factory.func._parse_phase1_key(*args, **kwargs)
        return kernel(*operands.values())

    return call


def _replace_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = _served(factory).look_up(args, kwargs)
        return found[0] if found else original(factory, *args, **kwargs)

    return compile


_policy()  # A mistyped value is refused at import.
JITImpl.__call__ = _replace_call(JITImpl.__call__)
JITImpl.compile = _replace_compile(JITImpl.compile)
