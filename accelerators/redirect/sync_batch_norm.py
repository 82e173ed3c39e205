"""SyncBatchNorm on the CPU, where torch refuses it for want of kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import distributed, nn

from .journal import Function, Journal
from .target import Target


def patch(journal: Journal, target: Target) -> None:
    def forward(original: Function, layer: nn.SyncBatchNorm, input: torch.Tensor) -> Any:
        is_shared = distributed.is_initialized() and distributed.get_world_size(layer.process_group) > 1
        return _normalize(layer, input) if layer.training and is_shared else original(layer, input)

    if target.type == "cpu" and distributed.is_available():
        journal.intercept(nn.SyncBatchNorm, "forward", forward)
        # All that this method does is to refuse the CPU.
        journal.intercept(
            nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None
        )


def _normalize(layer: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    layer._check_input_dim(input)
    # Channels last, to broadcast. float64, because the variance is a difference of two large sums.
    values = input.movedim(1, -1).double()
    rows = values.flatten(end_dim=-2)
    own = torch.stack([rows.new_full(rows.shape[1:], len(rows)), rows.sum(0), rows.square().sum(0)])
    count, total, squares = _SumOverRanks.apply(own, layer.process_group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if layer.track_running_stats:
        _track(layer, mean.detach(), (variance * count / (count - 1)).detach())
    values = (values - mean) * (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        values = values * layer.weight
    if layer.bias is not None:
        values = values + layer.bias
    return torch.empty_like(input).copy_(values.movedim(-1, 1))


def _track(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.num_batches_tracked += 1
    weight = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
    for running, latest in ((layer.running_mean, mean), (layer.running_var, variance)):
        running.lerp_(latest.to(running.dtype), weight)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _SumOverRanks.apply(gradient, context.group), None
