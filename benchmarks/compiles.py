"""`kbuild compile` beside `nvcc -cubin`, each a whole process, on a file that is edited before every run.

It needs CUDA_HOME for nvcc. The TileLang source is the template's GEMM as generated, so lowering is in neither.
Usage: python benchmarks/compiles.py [--rounds 5]
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from builds import KBUILD, ROOT, edit, empty_cache, timed
from kbuild.model.recipe import TileLang
from kbuild.system.cache import cache_root


def compare(title: str, source: Path, folders: list[Path], flags: list[str], rounds: int) -> None:
    env, includes = empty_cache(source.parent), [f"-I{each}" for each in folders]
    nvcc = [f"{os.environ['CUDA_HOME']}/bin/nvcc", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", *flags, *includes]
    options = [f"--option={each}" for each in (*flags, *includes)] if flags else includes
    ours, inner, theirs = [], [], []
    text = source.read_text()
    for _ in range(rounds + 1):
        edit(source)
        seconds, report = timed([KBUILD, "compile", source, "--sm=90", "--json", *options], source.parent, env)
        ours.append(seconds)
        inner.append(json.loads(report)["units"][0]["seconds"])
        source.write_text(text.replace("#include <tl_templates/cuda/nvrtc_std.h>", ""))
        theirs.append(timed([*nvcc, source], source.parent, {})[0])
        source.write_text(text)
    warm, alone, peer = (statistics.median(each) for each in (ours[1:], inner[1:], theirs))
    print(f"{title:16} nvcc {peer:5.2f} s  first {ours[0]:5.2f} s  warm {warm:5.2f} s, of which NVRTC {alone:5.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for template in ("cuda", "tilelang"):
            timed([KBUILD, "init", "--template", template, template], scratch, {})
        compare("scale_add.cu", scratch / "cuda/kernels/scale_add.cu", [], [], rounds)
        (scratch / "rmsnorm.cu").write_text((ROOT / "csrc/kernels/rmsnorm.cu").read_text())
        compare("rmsnorm.cu", scratch / "rmsnorm.cu", [ROOT / "csrc"], [], rounds)
        command = [KBUILD, "compile", "gemm_bias", "--sm=90", "--emit=source"]
        timed(command, scratch / "tilelang", {})
        # The cache may hold several versions, and generated code compiles only with the headers of its own.
        tilelang = (
            next(cache_root().glob(f"environments/*/tilelang-{TileLang().version}.dist-info")).parent / "tilelang"
        )
        folders = [tilelang / "src", tilelang / "3rdparty/cutlass/include"]
        compare("TileLang GEMM", next(scratch.glob("tilelang/*.cu")), folders, ["-std=c++20", "-w"], rounds)
        factory = scratch / "tilelang/kernels/gemm.py"
        factory.write_text(factory.read_text().replace("use_swizzle(8)", "use_swizzle(4)"))
        print(f"its factory edited, with lowering {timed(command, scratch / 'tilelang', {})[0]:5.2f} s")


if __name__ == "__main__":
    main()
