"""Uses the installed package with the JIT forbidden, and prints what happened as lines of JSON."""

import ctypes
import json
import sys
from types import SimpleNamespace

import torch
import tvm_ffi
from tilepack import Scaling, doubled, scale_kernel

_CUDA = 2
_DEVICE_TYPE_OFFSET = 8


def as_if_on_a_gpu(tensor):
    """A DLPack tensor names its device, and nothing reads its memory before the launch."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.restype = ctypes.c_void_p
    address = pointer_in(ctypes.py_object(capsule), b"dltensor")
    ctypes.c_int.from_address(address + _DEVICE_TYPE_OFFSET).value = _CUDA
    return tvm_ffi.from_dlpack(capsule)


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def on_gpu(major, sm_count):
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    gpu = SimpleNamespace(major=major, minor=0, multi_processor_count=sm_count)
    torch.cuda.get_device_properties = lambda _: gpu


half = Scaling(torch.float16, 0.5)
# The call reaches the compiled launcher, which then refuses memory that is not a GPU's.
eager = error_of(doubled, torch.empty(256))
on_gpu(9, 114)
kernel = scale_kernel(half)
x = torch.empty(1000, dtype=torch.float16)
out = torch.empty_like(x)
kernel(as_if_on_a_gpu(x), as_if_on_a_gpu(out))
seen = {
    "pointers": [out.data_ptr(), x.data_ptr()],
    "same kernel": scale_kernel(threads=128, offset=None, scaling=half) is kernel,
    "source": kernel.get_kernel_source(),
    "wrong dtype": error_of(kernel, as_if_on_a_gpu(x.float()), as_if_on_a_gpu(out)),
    "other argument": error_of(scale_kernel, Scaling(torch.float16, 0.25)),
    "other shape": error_of(doubled, torch.empty(512)),
    "other sm count": error_of(lambda: doubled(x=torch.empty(256))),
    "eager": eager,
}
on_gpu(8, 108)
seen["other architecture"] = error_of(scale_kernel, half, None)
on_gpu(9, 132)
seen["eager source"] = doubled.compile(x=torch.empty(256)).get_kernel_source()
json.dump(seen, sys.stdout)
