"""Readings on a common scale, inside the graph. Every feature is bounded, whatever a sensor reports."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cityahead.training.sensor.sites import Scales
from cityahead.training.timeseries.layers import squashed

LEVEL_NOISE = 0.25


class Scaled(NamedTuple):
    """[batch, sensors, channels, ...]; `origin` and `unit` are for the targets alone."""

    series: Tensor
    """[..., steps, features]"""
    own: Tensor
    """[..., steps]: the targets in `unit` from `origin`."""
    seen: Tensor
    origin: Tensor
    unit: Tensor


class Scaling(nn.Module):
    """`relative` adds logs, and changes since the newest reading, from which the forecast then starts."""

    table: Tensor
    logged: Tensor
    variation: Tensor

    def __init__(self, scales: Scales, targets: list[int], relative: bool) -> None:
        super().__init__()
        self.targets, self.relative = targets, relative
        table = torch.stack([torch.tensor(part) for part in (scales.centre, scales.spread, scales.pace)], -1)
        ratios = torch.where(table[..., 1] > 0, table[..., 1] / table[..., 0].abs(), torch.nan)
        self.register_buffer("table", table.float())
        self.register_buffer("logged", torch.tensor(scales.logged).float()[:, None] * relative)
        self.register_buffer(
            "variation", ratios.nanmedian(0).values.nan_to_num(1).clamp(max=1).float()[:, None]
        )

    def forward(self, values: Tensor, mask: Tensor, number: Tensor) -> Scaled:
        seen = mask.permute(0, 2, 3, 1).contiguous().float()
        values = values.permute(0, 2, 3, 1).contiguous()
        count = seen.sum(-1, keepdim=True).clamp(min=1)
        # Only the newest observed step has no later one.
        later = seen @ torch.ones(seen.shape[-1], seen.shape[-1], device=seen.device).tril(-1)
        newest = (values * seen * (1 - later).relu()).sum(-1, keepdim=True)
        change = (values - newest) * seen
        drift = change.sum(-1, keepdim=True) / count
        swing = ((change - drift).abs() * seen).sum(-1, keepdim=True) / count
        centre, spread, pace = self.table[number].split(1, -1)
        # A sensor without a trained scale is measured by its own window.
        unknown, mean = 1 - spread.sign(), newest + drift
        centre = centre * spread.sign() + unknown * mean
        spread = (spread + unknown * (swing + self.variation * mean.abs())).clamp(min=1e-12)
        pace = pace + unknown * (swing + 0.05 * spread)
        level = squashed((values - centre) / spread)
        if not self.relative:
            own = ((values - centre) / spread).clamp(-30, 30) * seen
            origin, unit = centre[:, :, self.targets], spread[:, :, self.targets]
            return Scaled(own.clamp(-8, 8)[..., None], own[:, :, self.targets], seen, origin, unit)
        logs = ((values / spread).clamp(0, 30) + 0.05).log() + 0.3
        level = level + self.logged * (logs - level)
        if self.training:  # Without noise, the weather identifies the date, which causes overfitting.
            shift = LEVEL_NOISE * torch.randn_like(level[:, :1, :, :1])
            shift[:, :, self.targets] = 0
            level = level + shift
        level = level * seen
        unit = 0.6 * swing + 0.4 * pace
        unit = (unit + 0.15 * self.logged * torch.minimum(newest.abs(), 10 * unit))[:, :, self.targets]
        own = (change[:, :, self.targets] / unit).clamp(-8, 8)
        series = torch.stack([level, 0.5 * squashed(change / pace)], -1)
        return Scaled(series, own, seen, newest[:, :, self.targets], unit)
