"""The processors that cases are planned for. The machine need not be any of them."""

from weldnn.core.target import AVX2, AVX512, GENERIC, NEON, Costs

TARGETS = {
    "avx512": AVX512,
    "avx2": AVX2._replace(l2=512 * 1024, threads=8),
    "neon": NEON,
    "generic": GENERIC._replace(threads=1),
    "avx512+vnni+bf16": AVX512._replace(features=("avx512bf16", "avx512vnni"), threads=16),
    "avx512+amx": AVX512._replace(
        features=("amx-bf16", "amx-int8", "amx-tile", "avx512bf16", "avx512vnni"),
        costs=Costs(has_quick_bfloat16=False),
    ),
    "avx512+adders": AVX512._replace(costs=Costs(adds_beside_fma=True)),
    "avx2+vnni": AVX2._replace(features=("avxvnni",)),
    "neon+dotprod+bf16": NEON._replace(features=("bf16", "dotprod")),
}

PLAIN = ("avx512", "avx2", "neon", "generic")
BFLOAT16 = ("avx512+vnni+bf16", "avx512+amx", "neon+dotprod+bf16")
INTEGER = ("avx2", "neon", "generic", "avx2+vnni", *BFLOAT16)
