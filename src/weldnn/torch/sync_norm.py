"""Batch normalization over all the processes of a `torch.distributed` group."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.norm import check_epsilon, check_rank
from weldnn.core.stored.state import FORMAT, check_format
from weldnn.torch.private import BatchNormBase
from weldnn.torch.sync_operators import sync_batch_norm, track_statistics

_PLAIN_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncBatchNorm(BatchNormBase):
    """Like `torch.nn.SyncBatchNorm`, for CPU tensors. Its state is that of `BatchNorm2d`.

    In training, every process of the group must run it, forward and backward, even without data.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = check_epsilon(eps), momentum, affine, track_running_stats
        super().__init__(num_features, *settings, device, dtype, bias=bias)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: dist.ProcessGroup | None = None
    ) -> nn.Module:
        """`module` with each of PyTorch's batch norms replaced. Parameters and buffers are shared.

        It is changed in place, unless it is a batch norm itself.
        """
        norms = {
            path: norm
            for path, norm in module.named_modules(remove_duplicate=False)
            if isinstance(norm, BatchNormBase) and not isinstance(norm, cls)
        }
        synced = {path: cls._like(path, norm, process_group) for path, norm in norms.items()}
        for path in filter(None, synced):
            module.set_submodule(path, synced[path])
        return synced.get("", module)

    @classmethod
    def _like(
        cls, path: str, module: BatchNormBase, process_group: dist.ProcessGroup | None
    ) -> Self:
        is_plain = any(type(module).forward is plain.forward for plain in _PLAIN_NORMS)
        if not is_plain or isinstance(module, LazyModuleMixin):
            why = "run it once first" if is_plain else "its own forward method would be lost"
            raise ArgumentTypeError(
                f"cannot convert {path or 'this'}, a {type(module).__name__}: {why}"
            )
        settings = module.eps, module.momentum, module.affine, module.track_running_stats
        synced = cls(module.num_features, *settings, process_group)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(synced, name, getattr(module, name))
        return synced.train(module.training)

    def forward(self, input: Tensor) -> Tensor:
        is_shared = dist.is_initialized() and dist.get_world_size(self.process_group) > 1
        if not (self.training and is_shared):
            return super().forward(input)
        self._check_input_dim(input)
        if not (input.is_cpu and input.is_floating_point()):
            raise ArgumentTypeError(
                f"input must be floating point on the CPU, got {input.dtype} on {input.device}"
            )
        scale = torch.ones(self.num_features) if self.weight is None else self.weight.float()
        shift = torch.zeros(self.num_features) if self.bias is None else self.bias.float()
        group = "" if self.process_group is None else self.process_group.group_name
        y, mean, variance, size = sync_batch_norm(input.float(), scale, shift, self.eps, group)
        if self.track_running_stats:
            running = [self.running_mean, self.running_var]
            track_statistics(
                running, self.num_batches_tracked, [mean, variance], size, self.momentum
            )
        result: Tensor = y.to(input.dtype)
        return result

    def __getstate__(self) -> dict[str, Any]:
        """All of it is PyTorch's, but the group."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"weldnn_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.pop("weldnn_format", 1))
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _check_input_dim(self, input: Tensor) -> None:
        check_rank("input", tuple(input.shape))
        if input.shape[1] != self.num_features:
            raise ArgumentError(
                f"input must have {self.num_features} channels, got shape {tuple(input.shape)}"
            )
