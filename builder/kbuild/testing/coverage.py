"""Works out which of a wheel's kernels ran, and whether a run shows that the wheel's GPU code works."""

import re
from collections.abc import Iterable

from kbuild.errors import CannotCheckError
from kbuild.model.kernels import Kernel
from kbuild.model.receipt import Coverage
from kbuild.testing.launches import Launches

_BUNDLED_LIBRARY = re.compile(r"[^/]+\.libs/")
# A kernel that was compiled at run time is in no file of the wheel, so it is known by not being one of these:
# the kernels of torch, CUB, Thrust, CuPy, XLA, cuBLAS, cuDNN, cuRAND, cuSOLVER, cuSPARSE and NCCL.
_OF_FRAMEWORKS = re.compile(
    r"_ZN(2at|3c10|14at_cuda_detail|3cub|6thrust|15stream_executor|3xla|7cutlass7Kernel2)|_ZN\d+_GLOBAL__N_.*2at"
    r"|cupy_|(loop|input|wrapped)_\w+|triton_(poi|red|per|tem)_|nvjet_|(ampere|hopper|sm\d+)_(xmma|\w*gemm_\w*[nt]{2}$)"
    r"|_Z.*(gemv|gemmSN|gemmk1|splitKreduce|dot_kernel|reduce_1Block)|.*(PyTorch|pytorch_|cublas|cudnn|curand|cusolver|cusparse|nccl)"
)


def coverage_of(kernels: Iterable[Kernel], launches: Launches, *, compiles_at_run_time: bool) -> Coverage:
    """`kernels` are those that the tested GPU loads. A kernel that several files hold counts once."""
    if launches.not_observed:
        return Coverage(not_observed=launches.not_observed)
    own = {kernel.symbol: kernel for kernel in kernels if _is_own(kernel)}
    if compiles_at_run_time or not own:
        return Coverage(ran=sum(symbol in own or not _OF_FRAMEWORKS.match(symbol) for symbol in launches.symbols))
    missed: dict[str, list[str]] = {}
    for symbol in own.keys() - launches.symbols:
        missed.setdefault(own[symbol].origin, []).append(own[symbol].short_name)
    by_source = {source: tuple(sorted(missed[source])) for source in sorted(missed)}
    return Coverage(ran=len(own.keys() & launches.symbols), total=len(own), missed=by_source)


def _is_own(kernel: Kernel) -> bool:
    return not _BUNDLED_LIBRARY.match(kernel.member) and not kernel.is_placeholder


def require_gpu_work(coverage: Coverage, launches: Launches, suite: str, output: str) -> None:
    """A suite whose GPU tests all skip still passes, and that must not count as a test of the wheel."""
    if coverage.ran or launches.made_context:
        return
    if coverage.not_observed:
        what = f"it never used the GPU. Launches could not be observed: {coverage.not_observed}"
    elif coverage.total is None:
        what = "no kernel ran, other than those of frameworks and of NVIDIA's libraries"
    else:
        what = f"none of the wheel's {coverage.total} kernels ran"
    fix = f"see why its GPU tests skip, or mark one that launches a kernel with @pytest.mark.{suite}"
    raise CannotCheckError(f"the {suite} suite passed, but {what}", fix=fix, output=output)
