"""Loss scaling for devices that lack float64 or the kernels of torch's own scaler."""

from __future__ import annotations

from collections import defaultdict

import torch


class PortableGradScaler(torch.amp.GradScaler):
    """Keeps the scale on the CPU, and asks no more of the device than a product and a sum."""

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        super()._lazy_init_scale_growth_tracker(torch.device("cpu"))

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        factor = inv_scale.item()
        sums: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        with torch.no_grad():
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if (gradient := parameter.grad) is None:
                    continue
                if gradient.dtype is torch.float16 and not allow_fp16:
                    raise ValueError(
                        "Cannot unscale float16 gradients. Keep the parameters in float32, "
                        "and let autocast lower the precision."
                    )
                values = gradient._values() if gradient.is_sparse else gradient
                # A sum is finite only if every term is.
                sums[values.device].append(values.mul_(factor).sum(dtype=torch.float32))
        # On the CPU, because `update` would fetch them there without waiting for the copy.
        return {
            device: (~torch.stack(totals).cpu().isfinite()).any().float() for device, totals in sums.items()
        }
