"""weldnn's kernels run on PyTorch's threads, so that two pools never spin against each other."""

import ctypes
from contextlib import AbstractContextManager

import torch

from weldnn.runtime.openmp import borrowing

_library = ctypes.CDLL(torch._C.__file__)


def pytorchs_threads() -> AbstractContextManager[None]:
    return borrowing(_library, torch.get_num_threads())
