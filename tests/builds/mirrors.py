"""Writes a small conda channel and a small Python index, whose packages have real metadata and no real contents."""

import io
import json
import tarfile

from support import append, make_wheel, sha256

TOOLS = """cmake ninja bash coreutils findutils grep sed bubblewrap cutlass libcublas-dev libcusparse-dev
libcusolver-dev git make patch patchelf which gawk tar gzip libstdcxx libgomp qemu-execve-aarch64"""
CUDA_PARTS = "cuda-nvcc-tools cuda-cudart-dev cuda-cudart-static cuda-driver-dev cuda-cuobjdump"
# Each CUDA of the channel, with the first GCC that its nvcc refuses.
GCC_LIMITS = {"12.1": 13, "12.8": 15, "13.0": 16}
LIBRARIES = ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python")
SHIM = b"AOTI_TORCH_EXPORT int aoti_torch_get_dim(void);"


def conda_packages(subdir):
    """Yield the name, the version and the metadata of each package."""
    for name in TOOLS.split():
        yield name, "9", {}
    for python in ("3.11", "3.12", "3.15"):
        yield "python", python, {}
    for target in {subdir, "linux-aarch64"}:
        yield f"sysroot_{target}", "2.28", {}
        for gcc in ("12.4", "13.4", "14.3"):
            yield f"gcc_impl_{target}", gcc, {}
            yield f"gxx_impl_{target}", gcc, {"depends": [f"gcc_impl_{target} {gcc}"]}
    for cuda, limit in GCC_LIMITS.items():
        own = {"depends": [f"cuda-version {cuda}"]}
        yield "cuda-version", cuda, {}
        yield "cuda-nvcc-impl", cuda, own | {"constrains": [f"gcc_impl_{subdir} <{limit}"]}
        for name in CUDA_PARTS.split():
            yield name, cuda, own
    yield "cuda-nvcc-impl", "13.9", {"depends": ["cuda-nvvm-impl 13.9"]}  # The rest of this version is yet to come.
    yield "only-for-cuda-13", "1", {"depends": ["cuda-version >=13"]}


def write_channel(folder):
    for subdir in ("linux-64", "linux-aarch64", "noarch"):
        (folder / subdir).mkdir(parents=True)
        index = {}
        for name, version, more in conda_packages(subdir) if subdir != "noarch" else ():
            record = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": subdir}
            record |= {"depends": [], **more}
            path = folder / subdir / f"{name}-{version}-0.tar.bz2"
            with tarfile.open(path, "w:bz2") as archive:
                for member, text in {"info/index.json": json.dumps(record), "info/files": name, name: subdir}.items():
                    info = tarfile.TarInfo(member)
                    info.size = len(text)
                    archive.addfile(info, io.BytesIO(text.encode()))
            index[path.name] = record | {"sha256": sha256(path), "size": path.stat().st_size}
        (folder / subdir / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, "packages": index}))


def publish(index, name, version, files=None, tag="py3-none-any", **more):
    """Add a wheel to an index, or replace one."""
    make_wheel(index / name, files, name=name.replace("-", "_"), version=version, tag=tag, **more)
    (index / name / "index.html").write_text("")
    for wheel in (index / name).glob("*.whl"):
        append(index / name / "index.html", f'<a href="{wheel.name}#sha256={sha256(wheel)}">{wheel.name}</a>')


def publish_torch(index, version, cuda, *, pythons=("3.12",), files=None, requires=()):
    contents = {f"torch/lib/lib{name}.so": b"" for name in LIBRARIES}
    contents["torch/include/torch/csrc/c/shim.h"] = SHIM
    contents["torch/share/cmake/Torch/TorchConfig.cmake"] = b""
    contents["torch/version.py"] = f"__version__ = '{version}'\ncuda = '{cuda}'".encode()
    needs = {
        "requires": [f"nvidia-cuda-runtime=={cuda}.1", *requires],
        "metadata": f"Requires-Python: >={pythons[0]}\n",
    }
    for cpu in ("x86_64", "aarch64"):
        for python in pythons:
            tag = "cp" + python.replace(".", "")
            publish(index, "torch", version, contents | (files or {}), f"{tag}-{tag}-manylinux_2_28_{cpu}", **needs)
    publish(index, "nvidia-cuda-runtime", f"{cuda}.1")


def publish_cuda(index, cuda):
    """NVIDIA's own packages, which are chosen through the extras of cuda-toolkit."""
    parts = {"cudart": "nvidia-cuda-runtime", "nvcc": "nvidia-cuda-nvcc"}
    for name in parts.values():
        publish(index, name, f"{cuda}.1")
    requires = [f"{name}=={cuda}.1; extra == '{extra}'" for extra, name in parts.items()]
    extras = "".join(f"Provides-Extra: {extra}\n" for extra in parts)
    publish(index, "cuda-toolkit", f"{cuda}.0", requires=requires, metadata=extras)
