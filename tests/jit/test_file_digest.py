import numpy as np

from weldnn.jit.file_digest import _BLOCK_BYTES, file_digest

FILE = np.random.default_rng(0).bytes(3 * _BLOCK_BYTES + 5)


def flipped(*bits):
    changed = bytearray(FILE)
    for bit in bits:
        changed[bit // 8] ^= 1 << bit % 8
    return changed


def test_every_change_gives_another_digest():
    first, second, rest = FILE[:_BLOCK_BYTES], FILE[_BLOCK_BYTES:], FILE[2 * _BLOCK_BYTES :]
    files = [FILE, b"", FILE[:-1], FILE + b"\0", second[:_BLOCK_BYTES] + first + rest]
    files += [flipped(bit) for bit in range(0, 8 * len(FILE), 31)]
    files += [flipped(31, bit) for bit in (63, 95, 127, 8 * _BLOCK_BYTES + 31)]  # two signs
    assert len({*map(file_digest, files)}) == len(files)


def test_a_digest_depends_on_the_cache_and_not_on_where_the_bytes_lie(tmp_path, monkeypatch):
    digest = file_digest(FILE)
    assert file_digest(memoryview(b"odd" + FILE)[3:]) == digest
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path))
    assert digest != file_digest(FILE) == file_digest(FILE)
