"""What schedules and kernels know about a processor."""

from typing import NamedTuple

KIB = 1024
CACHE_LINE = 64
LINE_FLOATS = CACHE_LINE // 4


class Target(NamedTuple):
    """An instruction set with the caches around it. Sizes are in bytes."""

    isa: str
    triple: str
    cpu: str
    """LLVM's name for the feature set. It is a level, so every processor gets the same code."""
    lanes: int
    """Float32 values in one vector register."""
    registers: int
    l1: int = 32 * KIB
    l2: int = 1024 * KIB
    l3: int = 16 * 1024 * KIB
    cores: int = 2
    """How finely to cut work. Nothing that changes a result's bits may depend on it."""
    fma_rate: int = 2
    """Vector multiply-adds that a core starts in a cycle."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def masks_loads(self) -> bool:
        """Whether a masked load beats loading a short vector in pieces."""
        return self.cpu in {"x86-64-v3", "x86-64-v4"}

    @property
    def masks_stores(self) -> bool:
        """AVX2 has masked stores too, but AMD's processors run them in microcode."""
        return self.cpu == "x86-64-v4"


AVX512 = Target("avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", lanes=16, registers=32)
AVX2 = Target("avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", lanes=8, registers=16)
NEON = Target("neon", "aarch64-unknown-linux-gnu", "generic", lanes=4, registers=32)
GENERIC = Target("generic", "x86_64-unknown-linux-gnu", "generic", lanes=4, registers=16)

TARGETS = {target.isa: target for target in (AVX512, AVX2, NEON, GENERIC)}
