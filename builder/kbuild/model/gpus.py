"""Tables of GPUs, SM families, compilers and drivers. A new GPU is one row."""

Capability = tuple[int, int]
Gpu = Capability | str  # A string is an AMD target, such as "gfx942".

FAMILIES: dict[str, tuple[str, ...]] = {"80": ("80", "89"), "90": ("90a",), "100": ("100f", "120f")}

# Each model is spelled in lower case, without spaces and without the words of `NEUTRAL_WORDS`.
_MODELS: dict[Capability, str] = {
    (6, 0): "p100",
    (7, 0): "v100 v100s gv100 quadrogv100 titanv",
    (7, 2): "xavier",
    (7, 5): "t4 t4g t10 t400 t500 t550 t600 t1000 t1200 t2000 quadrot1000 quadrot2000 titanrtx mx450 mx550"
    " quadrortx3000 quadrortx4000 quadrortx5000 quadrortx6000 quadrortx8000"
    " gtx1630 gtx1650 gtx1660 rtx2060 rtx2070 rtx2080",
    (8, 0): "a100 a100x a800 a30 a30x ax800",
    (8, 6): "a10 a10g a10m a16 a2 a40 rtxa400 rtxa500 rtxa1000 rtxa2000 rtxa3000 rtxa4000 rtxa4500 rtxa5000 rtxa5500"
    " rtxa6000 mx570 rtx2050 rtx3050 rtx3060 rtx3070 rtx3080 rtx3090",
    (8, 7): "orin",
    (8, 9): "l2 l4 l20 l40 l40g l40s rtx4050 rtx4060 rtx4070 rtx4080 rtx4090 rtx500ada rtx1000ada rtx2000ada"
    " rtx2000eada rtx3000ada rtx3500ada rtx4000ada rtx4500ada rtx5000ada rtx5880ada rtx6000ada",
    (9, 0): "h100 h200 h800 h20 gh200",
    (10, 0): "b100 b200 gb200",
    (10, 3): "b300 gb300",
    (11, 0): "thor t4000 t5000",
    (12, 0): "rtx5050 rtx5060 rtx5070 rtx5080 rtx5090 rtx6000d rtxpro500 rtxpro1000 rtxpro2000 rtxpro3000 rtxpro4000"
    " rtxpro4500 rtxpro5000 rtxpro6000 rtxpro6000d",
    (12, 1): "gb10 spark",
}
NVIDIA_MODELS = {name: found for found, names in _MODELS.items() for name in names.split()}
# An architecture's name alone stands for the first of its capabilities.
ARCHITECTURES: dict[str, tuple[Capability, ...]] = {
    "volta": ((7, 0), (7, 2)),
    "turing": ((7, 5),),
    "ampere": ((8, 0), (8, 6), (8, 7)),
    "ada": ((8, 9),),
    "hopper": ((9, 0),),
    "blackwell": ((10, 0), (10, 3), (11, 0), (12, 0), (12, 1)),
    "rubin": ((10, 7),),
}
NVIDIA_NAMES = NVIDIA_MODELS | {name: capabilities[0] for name, capabilities in ARCHITECTURES.items()}
# These words of a name give the brand, the board or the memory, and never change the capability.
NEUTRAL_WORDS = (
    r"nvidia|tesla|geforce|grid|amd|instinct|jetson|tegra|[adhim]gx|grace|superchip|lovelace|nvgpu|nano|nx|industrial"
    r"|developer|kit|pcie?|sxm[0-9]?|nvl[0-9]*|oam|fhhl|dgxs|ls|n|cnx|sff|ac|active|[0-9]+gb?|gb|hbm[0-9]e?|3e"
    r"|ti|super|d|v2|laptop|mobile|embedded|gpu|with|max|q|design|generation|server|workstation|edition"
    r"|mig|[1-7]g\.[0-9]+gb|[0-9]{1,2}[abcq]"
)

AMD_NAMES = {
    "mi100": "gfx908",
    "mi210": "gfx90a",
    "mi250": "gfx90a",
    "mi250x": "gfx90a",
    "mi300a": "gfx942",
    "mi300x": "gfx942",
    "mi325x": "gfx942",
    "mi350x": "gfx950",
    "mi355x": "gfx950",
}

# These GPUs are built together with an Arm CPU. The capabilities are those of the Jetsons and the GB10.
ARM_NAMES = ("gh200", "gb200", "gb300", "jetson", "grace")
ARM_CAPABILITIES: frozenset[Capability] = frozenset({(7, 2), (8, 7), (10, 1), (11, 0), (12, 1)})

# 10.1 is Thor under CUDA 12, which is outside the 10.x family and became 11.0.
OWN_FAMILY: frozenset[Capability] = frozenset({(10, 1)})

# Each row gives the multiprocessors of the usual card (V100, T4, A100, A10, Orin, L4, H100, B200, B300, Thor, RTX 5090,
# GB10), and the most shared memory that one block can have, in KiB.
DEVICES: dict[Capability, tuple[int, int]] = {
    (7, 0): (80, 96),
    (7, 5): (40, 64),
    (8, 0): (108, 163),
    (8, 6): (72, 99),
    (8, 7): (16, 163),
    (8, 9): (58, 99),
    (9, 0): (132, 227),
    (10, 0): (148, 227),
    (10, 3): (148, 227),
    (11, 0): (20, 227),
    (12, 0): (170, 99),
    (12, 1): (48, 99),
}
ALL_CAPABILITIES = [(major, minor) for major in range(5, 20) for minor in range(10)]


def device_facts(gpu: Capability) -> tuple[int, int]:
    """Return the multiprocessors and the bytes of shared memory. A GPU that is not listed gets what every GPU has."""
    multiprocessors, kibibytes = DEVICES.get(gpu, (16, 48))
    return multiprocessors, kibibytes << 10


def resident_warps(gpu: Capability) -> int:
    """Return the most warps that one multiprocessor can hold."""
    if gpu == (7, 5):
        return 32
    return 64 if gpu <= (8, 0) or gpu in ((9, 0), (10, 0), (10, 3)) else 48


# nvcc knows these architectures from the given version until the next row's.
_UP_TO_HOPPER = "50 52 53 60 61 62 70 72 75 80 86 87 89 90 90a"
_CUDA_13 = "75 80 86 87 88 89 90 90a 100 100a 100f 103 103a 103f 110 110a 110f 120 120a 120f 121 121a 121f"
NVCC_ARCHS: dict[tuple[int, int], str] = {
    (12, 0): _UP_TO_HOPPER,
    (12, 8): f"{_UP_TO_HOPPER} 100 100a 101 101a 120 120a",
    (12, 9): f"{_UP_TO_HOPPER} 100 100a 100f 101 101a 101f 103 103a 103f 120 120a 120f 121 121a 121f",
    (13, 0): _CUDA_13,
    (13, 4): f"{_CUDA_13} 107 107a 107f",
}
NEWEST_KNOWN_CUDA = (13, 5)  # A later nvcc is given any architecture, and refuses those that it does not know.
FIRST_CUDA_WITH_FAMILY_TARGETS = (12, 9)

DRIVER_FOR_CUDA_MAJOR = {10: 410, 11: 450, 12: 525, 13: 580}
DRIVER_FOR_ZSTD = 550
# --concat came with CUDA 13.4, whose driver is 615. Driver 580 cannot load such code, and those between are untried.
DRIVERS_UNTRIED_WITH_CONCAT = range(581, 615)
DRIVER_FOR_PTX: dict[tuple[int, ...], int] = {
    (7, 0): 450,
    (7, 1): 455,
    (7, 2): 460,
    (7, 3): 465,
    (7, 4): 470,
    (7, 5): 495,
    (7, 6): 510,
    (7, 7): 515,
    (7, 8): 520,
    (8, 0): 525,
    (8, 1): 530,
    (8, 2): 535,
    (8, 3): 545,
    (8, 4): 550,
    (8, 5): 555,
    (8, 6): 565,
    (8, 7): 570,
    (8, 8): 575,
    (9, 0): 580,
    (9, 1): 590,
    (9, 2): 595,
    (9, 3): 610,
    (9, 4): 615,
}
CUDA_MAJOR_FOR_PTX_MAJOR = {6: 10, 7: 11, 8: 12, 9: 13}
