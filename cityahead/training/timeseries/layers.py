"""What the flow and sensor networks share."""

import torch
from torch import Tensor, nn

HIDDEN = -1e4
"""Added to the attention scores of what may not be seen."""


def gather_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """[batch, n, ...] and [batch, k] to [batch, k, ...]."""
    starts = torch.arange(tensor.shape[0], device=tensor.device)[:, None] * tensor.shape[1]
    return torch.unflatten(
        tensor.flatten(0, 1).index_select(0, (indices + starts).flatten()), 0, indices.shape
    )


def squashed(values: Tensor) -> Tensor:
    """Nearly linear up to 1, and never past 4."""
    return values / (1 + 0.25 * values.abs())


class QuantileNetwork(nn.Module):
    """Both networks end in an 80% interval, whose width is calibrated after training."""

    entity_weight_names: tuple[str, ...]
    """The weights with a row per entity."""
    widening: Tensor

    def __init__(self, targets: int) -> None:
        super().__init__()
        self.register_buffer("widening", torch.ones(targets, 1))

    def quantiles(self, raw: Tensor, origin: Tensor, unit: Tensor) -> Tensor:
        """`raw` is [..., targets, 3, horizon]; `origin` and `unit` broadcast to [..., targets, horizon]."""
        low, middle, high = raw.float().unbind(-2)
        middle, reach = origin + unit * middle, unit * self.widening
        softplus = nn.functional.softplus
        return torch.stack([middle - reach * softplus(low), middle, middle + reach * softplus(high)], -2)
