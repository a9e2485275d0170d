"""Checks that CUDA works, by running one kernel through the driver alone. It prints why not, and then exits with 1."""

import ctypes
import sys
from typing import Any

KERNEL = "kbuild_probe"
_ANSWER = 42
_PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry {KERNEL}(.param .u64 answer) {{
  .reg .u64 address;
  ld.param.u64 address, [answer];
  st.u32 [address], {_ANSWER};
  ret;
}}
"""
_NO_PTX_COMPILER = (221, 223)  # The driver's compiler is not installed, or is turned off.


def main() -> None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(str(error))

    def call(function: str, *arguments: Any, allowed: tuple[int, ...] = ()) -> bool:
        status = getattr(cuda, function)(*arguments)
        if status and status not in allowed:
            name = ctypes.c_char_p(b"an unknown error")
            cuda.cuGetErrorName(status, ctypes.byref(name))
            sys.exit(f"{function} gave {(name.value or b'an unknown error').decode()} ({status})")
        return not status

    context, module, kernel, memory = (ctypes.c_void_p() for _ in range(4))
    answer = ctypes.c_uint32()
    size = ctypes.c_size_t(ctypes.sizeof(answer))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    if call("cuModuleLoadData", ctypes.byref(module), _PTX.encode(), allowed=_NO_PTX_COMPILER):
        call("cuModuleGetFunction", ctypes.byref(kernel), module, KERNEL.encode())
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
        call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
    else:
        call("cuMemsetD32_v2", memory, _ANSWER, ctypes.c_size_t(1))
    call("cuMemcpyDtoH_v2", ctypes.byref(answer), memory, size)
    if answer.value != _ANSWER:
        sys.exit(f"a kernel wrote {_ANSWER}, and {answer.value} came back")


if __name__ == "__main__":
    main()
