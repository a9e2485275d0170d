"""The habits of published CUDA extensions: no pyproject.toml, a GPU probe, and an SM list of its own."""

import os
from pathlib import Path

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

VERSION = "1.2.0"

if not torch.cuda.is_available():
    raise SystemExit("this package needs a GPU to build")
major, minor = torch.cuda.get_device_capability()
nvcc = ["-gencode", "arch=compute_70,code=sm_70", "-gencode=arch=compute_86,code=[sm_86,compute_86]", "--threads", "4"]
with_cuda = os.environ.get("HARDCODED_CUDA", "1") == "1"

setup(
    name="Hard.Coded",
    version=VERSION,
    description=f"built on compute capability {major}.{minor}",
    packages=["hardcoded"],
    install_requires=["torch>=2.1"],
    ext_modules=[
        CUDAExtension(
            "hardcoded._C",
            [str(path) for path in Path("csrc").iterdir() if with_cuda or path.suffix != ".cu"],
            extra_compile_args={"cxx": ["-march=native"], "nvcc": nvcc},
            runtime_library_dirs=["/home/build/lib", str(Path(torch.__file__).parent / "lib")],
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
Path("hardcoded/_built.py").write_text("")
