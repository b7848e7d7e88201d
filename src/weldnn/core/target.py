"""What schedules and kernels know about a processor."""

from typing import NamedTuple

KIB = 1024
CACHE_LINE = 64
LINE_FLOATS = CACHE_LINE // 4


class Costs(NamedTuple):
    """The cost models' parameters for one core. Times are in cycles."""

    fma_rate: int = 2
    """The vector multiply-adds that start in each cycle."""
    fma_latency: int = 4
    load_rate: int = 2
    has_quick_bfloat16: bool = True
    """Whether a vector dot product of bfloat16 is as quick as an FMA. Intel's take 3× as long."""
    widens_beside_fma: bool = False
    """Whether float16 is widened on other units than those that multiply, as on AMD's cores."""
    adds_beside_fma: bool = False
    """Whether two additions can start in a cycle beside two FMAs, as on Zen 5."""
    streams_into_l1: bool = False
    """Whether L1 tracks enough misses to prefetch main memory straight into it, as Zen 5's does."""
    cold_bytes: int = 4
    """The bytes of weights streamed in a cycle from main memory, where a network's usually are."""
    copy: int = 8
    """To gather a vector of a window's inputs."""
    sharing: int = 16
    """For a vector that passes through memory or to another core."""
    halo: int = 50
    """For a vector that two cores read in one step, and one of them then overwrites."""
    step: int = 10_000
    """For each thread, to end a shared step and begin the next."""
    lane_sum: int = 2
    """To add the neighbouring lanes of two vectors: two shuffles and an addition."""
    transform: int = 6
    """For each cache line that enters or leaves Winograd's product."""
    bfloat16_transform: int = 3
    """Its tiles are small, and need no checks."""
    gradient_transform: int = 9
    row_transform: int = 4
    """For each vector of products, where only one axis is transformed."""
    matrix_step: int = 72
    """For AMX's four products in one step of a microtile, with their loads from L2."""
    matrix_epilogue: int = 280
    staging: int = 7
    """For each cache line that is copied for AMX."""
    least_winograd: int = 50_000
    """A layer whose direct kernel takes fewer cycles than this does not use Winograd."""
    winograd_margin: float = 0.9
    """Winograd is less exact, so it must take at most this share of the direct time."""
    row_winograd_margin: float = 0.8
    pairing_margin: float = 0.94
    lane_split_margin: float = 0.93


class Target(NamedTuple):
    """An instruction set with the caches around it. Sizes are in bytes."""

    isa: str
    triple: str
    cpu: str
    """LLVM's CPU name. It is a generic level, so all processors of a level get the same code."""
    lanes: int
    """Float32 values in one vector register."""
    registers: int
    reserved: int
    """Registers that a microkernel leaves for broadcasts, or for a product without FMA."""
    features: tuple[str, ...] = ()
    """LLVM's names for features beyond `cpu`. LLVM aborts on an instruction of any other."""
    imitated: tuple[str, ...] = ()
    """Features that it lacks, whose dot products run by a portable fallback, for tests."""
    l1: int = 32 * KIB
    l2: int = 1024 * KIB
    l3: int = 16 * 1024 * KIB
    threads: int = 2
    """How finely to cut work. Nothing that changes a result's bits may depend on it."""
    costs: Costs = Costs()
    skips_zeros: bool = True
    """Whether products may skip the zeros that they expect."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def native_features(self) -> frozenset[str]:
        return frozenset({*self.features, "sse2" if self.is_x86 else "neon"})

    def offers(self, feature: str) -> bool:
        return feature in self.native_features or feature in self.imitated

    def without_amx(self) -> "Target":
        def others(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(name for name in names if not name.startswith("amx"))

        return self._replace(features=others(self.features), imitated=others(self.imitated))

    @property
    def register_bits(self) -> int:
        """A vector register's width. LLVM splits wider vectors, except in x86 or Arm intrinsics."""
        return {"x86-64-v3": 256, "x86-64-v4": 512}.get(self.cpu, 128)

    @property
    def widens_float16(self) -> bool:
        """Whether one instruction converts a vector of float16."""
        return self.cpu in {"x86-64-v3", "x86-64-v4"}

    @property
    def gains_by_skipping(self) -> bool:
        """Whether vectors are wide enough, and their masks cheap enough, to skip zeros."""
        return self.cpu in {"x86-64-v3", "x86-64-v4"}

    @property
    def has_few_registers(self) -> bool:
        return self.registers <= 16

    def masks_loads(self, element_bits: int) -> bool:
        """Whether a masked load beats loading a short vector in pieces."""
        return self.cpu == "x86-64-v4" or (self.cpu == "x86-64-v3" and element_bits >= 32)

    @property
    def masks_stores(self) -> bool:
        """AVX2 has masked stores too, but AMD's processors run them in microcode."""
        return self.cpu == "x86-64-v4"


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX512 = Target("avx512", _X86, "x86-64-v4", lanes=16, registers=32, reserved=1)
AVX2 = Target("avx2", _X86, "x86-64-v3", lanes=8, registers=16, reserved=1)
NEON = Target("neon", _ARM, "generic", lanes=4, registers=32, reserved=6)
GENERIC = Target("generic", _X86, "generic", lanes=4, registers=16, reserved=2)

TARGETS = {target.isa: target for target in (AVX512, AVX2, NEON, GENERIC)}
