"""Words come back from their compact form."""

import numpy as np

from weldnn.exporter.native.compact import compacted, expand
from weldnn.runtime import Program, external, kernel


@kernel
def expand_all(k, compact, words):
    expand(k, compact, compact.shape[0], words)


def test_words_of_every_length_come_back_and_small_ones_take_a_byte():
    edges = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0, 1)]
    words = np.int64([*edges, -(2**63), 2**63 - 1])
    compact, found = np.frombuffer(compacted(words), np.uint8), np.empty_like(words)
    regions = [external(array.shape, array.dtype) for array in (compact, found)]
    Program([expand_all(*regions)], regions).run(compact, found)
    assert found.tolist() == words.tolist()
    assert len(compacted(np.arange(-64, 64))) == 128
