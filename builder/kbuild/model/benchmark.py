"""The result of timing an old wheel against a new one, and the rule for calling the new one slower."""

import statistics
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from kbuild.model.manifest import Artifact
from kbuild.model.receipt import TestedGpu

BENCHMARK_VERSION = 1
BENCHMARK_SUFFIX = ".benchmark.json"
FEWEST_TURNS = 3


class Timing(Struct, frozen=True, kw_only=True):
    """One benchmark's times on both wheels. `slowdown` and `noise` are percentages of the old wheel's time."""

    name: str
    # "noisy" means that the new wheel seems slower by more than the tolerance, but by no more than the noise.
    verdict: Literal["same", "faster", "slower", "noisy"]
    slowdown: float
    noise: float
    old: tuple[float, ...]  # Each turn gives its median time, in seconds.
    new: tuple[float, ...]

    @staticmethod
    def of(name: str, old: Sequence[float], new: Sequence[float], tolerance: float) -> "Timing":
        """Medians and quartiles are used so that one disturbed turn can neither raise an alarm nor hide one."""
        usual = statistics.median(old)
        # Another process on the GPU can delay most turns of one wheel by chance, so its best turn must be slower too.
        changes = (statistics.median(new) / usual - 1, min(new) / min(old) - 1)
        slowdown = 100 * statistics.median([*changes, 0])  # This is the smaller one, or zero if they disagree.
        noise = 100 * (_spread(old) + _spread(new)) / usual
        verdict: Literal["same", "faster", "slower", "noisy"] = "same"
        if slowdown > tolerance:
            verdict = "slower" if slowdown > noise else "noisy"
        elif -slowdown > max(tolerance, noise):
            verdict = "faster"
        return Timing(
            name=name,
            verdict=verdict,
            slowdown=round(slowdown, 2),
            noise=round(noise, 2),
            old=tuple(old),
            new=tuple(new),
        )

    @property
    def columns(self) -> tuple[str, str, str, str]:
        """The old time, the new time, the change and the noise, as tables show them."""
        old, new = (_format_time(statistics.median(times)) for times in (self.old, self.new))
        return old, new, f"{self.slowdown:+.1f}%", f"{self.noise:.1f}%"


def _spread(times: Sequence[float]) -> float:
    """Return the interquartile range. For three turns, that is their whole range."""
    low, _, high = statistics.quantiles(times)
    return high - low


def _format_time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


class BenchmarkResult(Struct, frozen=True, kw_only=True):
    schema_version: int
    old: Artifact
    new: Artifact
    tests_sha256: str
    tolerance: float
    timings: tuple[Timing, ...]
    not_compared: tuple[str, ...]  # Only one of the wheels ran these benchmarks.
    gpu: TestedGpu
    python: str
    torch: str
    kbuild_version: str
    finished_at: str
    seconds: float

    @property
    def file_name(self) -> str:
        return f"{self.new.file}.sm{self.gpu.capability.replace('.', '')}{BENCHMARK_SUFFIX}"

    def with_verdict(self, verdict: str) -> list[Timing]:
        return [timing for timing in self.timings if timing.verdict == verdict]
