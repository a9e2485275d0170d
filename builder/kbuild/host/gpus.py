"""The GPUs of this machine, found as a wheel's import guard finds them."""

from msgspec import Struct

from kbuild.shipped import guard
from kbuild.shipped.guard import Gpu as Gpu


class HostGpus(Struct, frozen=True):
    visible: tuple[Gpu, ...]
    driver: str | None


def host_gpus() -> HostGpus:
    installed, driver = guard.installed_gpus()
    return HostGpus(tuple(guard.visible_gpus(installed)), driver)


def capability_text(gpu: Gpu) -> str:
    return f"{gpu.capability[0]}.{gpu.capability[1]}"
