"""ST-LLM, small: one token per station, made of its history, its profile, the time and its identity.

Each block attends to the peers' tokens as they were embedded, so a station's forecast needs no other
station's. Nothing depends on the stations' order.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cityahead.training.timeseries.layers import HIDDEN, QuantileNetwork, gather_rows, squashed

CITY_NOISE = 0.05
DROPOUT = 0.15
TERMS = 4
EFFECT_WIDTH = 32
EFFECT_STEPS = 5
MAX_LOG_EFFECT = 4


@dataclass(frozen=True)
class Config:
    stations: int
    channels: int
    targets: list[int]
    window: int
    horizon: int
    slots: int
    blocks: int
    without: list[str]
    covariates: int = 0
    """How many future covariates follow the channels in `usual`."""
    observed: list[int] | None = None
    """With covariates, the channels that have values. `channels` and `targets` refer to these alone."""
    whole: bool = False
    """Whether all counts are whole numbers."""
    width: int = 96
    heads: int = 3


def towards_whole(forecast: Tensor) -> Tensor:
    """Move the median towards an integer, smoothly so that floating-point error cannot flip it."""
    low, middle, high = forecast.unbind(-2)
    for _ in range(2):
        middle = middle - torch.sin(math.tau * (middle - middle.floor())) / math.tau
    return torch.stack([torch.minimum(low, middle), middle, torch.maximum(high, middle)], -2)


class Embeddings(nn.Module):
    """The temporal and the spatial embedding. Station 0 stands for any that the model does not know."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.day, self.slot = nn.Embedding(7, width), nn.Embedding(config.slots, width)
        self.station = nn.Embedding(config.stations + 1, width)
        for table in (self.day, self.slot, self.station):
            nn.init.normal_(table.weight, std=0.05)
        self.temporal, self.spatial = ("temporal" not in config.without), ("spatial" not in config.without)

    def forward(self, calendar: Tensor, number: Tensor) -> Tensor:
        spatial = self.station(number) * self.spatial
        temporal = (self.day(calendar[:, 0]) + self.slot(calendar[:, 1])) * self.temporal
        return torch.cat([spatial, temporal[:, None].expand_as(spatial)], -1)


def _compare_adjacent_steps(series: Tensor) -> Tensor:
    """Return the mean of the two adjacent steps of `series` [..., steps], or of the one, minus the step."""
    before = torch.cat([series[..., 1:2], series[..., :-1]], -1)
    after = torch.cat([series[..., 1:], series[..., -2:-1]], -1)
    return (before + after) / 2 - series


class CovariateEffect(nn.Module):
    """A factor on the expected count of each step, from the future covariates at and around that step."""

    scales: Tensor

    def __init__(self, config: Config, station_width: int) -> None:
        super().__init__()
        self.register_buffer("scales", torch.tensor([[0.0], [1.0]]).repeat(1, config.covariates))
        """[centre and scale, covariates]"""
        self.steps = nn.Conv1d(2 * config.covariates, EFFECT_WIDTH, EFFECT_STEPS, padding="same")
        self.station = nn.Linear(station_width + config.covariates, EFFECT_WIDTH)
        self.head = nn.Linear(EFFECT_WIDTH, config.channels)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, covariates: Tensor, embedding: Tensor) -> Tensor:
        """[batch, steps, (value, mask, ...), stations, covariates] to [batch, stations, channels, steps]."""
        mask = covariates[:, :, 1].transpose(1, 2)
        values = squashed((covariates[:, :, 0].transpose(1, 2) - self.scales[0]) / self.scales[1]) * mask
        series = torch.cat([values, mask - 1], -1).flatten(0, 1).mT
        hidden = torch.unflatten(self.steps(series).mT, 0, mask.shape[:2])
        hidden = hidden + self.station(torch.cat([embedding, values.mean(2)], -1))[:, :, None]
        return torch.exp(MAX_LOG_EFFECT * self.head(hidden.relu()).tanh()).mT


class Description(NamedTuple):
    features: Tensor
    excess: Tensor
    volume: Tensor
    """Sums of `excess` over sums of `volume` tell how the city departs from its profiles."""
    ahead: Tensor
    """[batch, stations, targets, 2 + TERMS, horizon]: the expected count, its noise, and corrections."""


class SmallSTLLM(QuantileNetwork):
    entity_weight_names = ("embeddings.station.weight",)

    def __init__(self, config: Config) -> None:
        super().__init__(len(config.targets))
        self.config, width, window = config, config.width, config.window
        steps = window + config.horizon
        features = config.channels * (3 * window + 3 * steps + config.horizon + 2)
        self.embeddings = Embeddings(config, width // 3)
        self.fusion = nn.Linear(features + 2 * (width // 3), 2 * width)
        self.token, self.token_norm = nn.Linear(2 * width, width), nn.LayerNorm(width)
        self.city = nn.Linear(config.channels * (window + steps), width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.head = nn.Linear(width, len(config.targets) * (3 + TERMS) * config.horizon)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.effect = CovariateEffect(config, width // 3) if config.covariates else None

    def forward(
        self,
        values: Tensor,
        mask: Tensor,
        number: Tensor,
        usual: Tensor,
        calendar: Tensor,
        focus: Tensor,
        peers: Tensor,
        sees: Tensor,
    ) -> tuple[Tensor, Tensor]:
        config = self.config
        with torch.autocast(values.device.type, enabled=False):
            factor = None
            if self.effect:
                factor = self.effect(usual[..., -config.covariates :], self.embeddings.station(number))
            if config.observed:
                values, mask, usual = (tensor[..., config.observed] for tensor in (values, mask, usual))
            features, excess, volume, ahead = self._describe(values, mask, usual, factor)
        fused = self.fusion(torch.cat([features, self.embeddings(calendar, number)], -1))
        tokens = self.token(functional.dropout(fused.relu(), DROPOUT, self.training)).float()
        visible = sees.float() * ("attention" not in config.without)
        busier = (visible @ gather_rows(excess, peers)) / (visible @ gather_rows(volume, peers) + 1)
        if (
            self.training
        ):  # Without noise, the city's totals identify the date, and the network memorises its labels.
            busier = busier + CITY_NOISE * torch.randn_like(busier[:, :1])
        hidden, keys = (
            gather_rows(tokens, focus) + 3 * self.city(busier),
            self.token_norm(gather_rows(tokens, peers)),
        )
        bias, anyone = (1 - visible[:, None]) * HIDDEN, visible.sum(-1, keepdim=True).sign()
        attention = torch.zeros_like(visible[:, 0])
        for block in self.blocks:
            hidden, first = block(hidden, keys, bias, anyone)
            attention = attention + first / config.blocks
        raw = self.head(hidden).unflatten(-1, (len(config.targets), 3 + TERMS, config.horizon))
        raw, shares = raw.float().split([3, TERMS], -2)
        expected, unit, terms = gather_rows(ahead, focus).split([1, 1, TERMS], -2)
        origin = expected + unit * (shares * terms).sum(-2, keepdim=True)
        forecast = self.quantiles(raw, origin[..., 0, :], unit[..., 0, :])
        if self.training:  # The leak keeps a gradient for forecasts below zero.
            return functional.leaky_relu(forecast, 0.05), attention
        return (towards_whole(forecast) if config.whole else forecast).relu(), attention

    def _describe(self, values: Tensor, mask: Tensor, usual: Tensor, factor: Tensor | None) -> Description:
        """Counts as departures from the profile. The work is on [batch, station, channel, step]."""
        config, window = self.config, self.config.window
        seen = mask.float().permute(0, 2, 3, 1).contiguous()
        counts = values.permute(0, 2, 3, 1).contiguous() * seen
        usual = usual.permute(2, 0, 3, 4, 1).contiguous() * ("profiles" not in config.without)
        weekly, weeks, daily, days = usual.unbind(0)
        if factor is not None:
            weekly, daily = weekly * factor, daily * factor
        level = counts.sum(-1, keepdim=True) / seen.sum(-1, keepdim=True).clamp(min=1)
        evidence = 2 * weeks + 0.7 * days + 1e-4
        known = 1 - 1e-4 / evidence
        expected = (2 * weeks * weekly + 0.7 * days * daily + 1e-4 * level) / evidence
        root = (expected + 1).sqrt()
        unit = root + expected * (0.55 - 0.5 * known)
        past, weekday = expected[..., :window], (weekly - daily) * weeks.sign()
        # The difference from the adjacent slots is either noise in the profile or a real peak.
        has_adjacent = (_compare_adjacent_steps(weeks.sign()) + weeks.sign()).floor()
        bend = _compare_adjacent_steps(torch.stack([weekday, daily])) * has_adjacent
        own = [(part / unit).clamp(-6, 6) for part in (weekday, *bend)]
        features = [
            ((counts - past) / unit[..., :window] * seen).clamp(-12, 12) * 0.5,
            ((counts + 1) / (past + 1)).log().clamp(-3, 3) * seen,
            seen - 1,
            root.log().clamp(max=6) - 1,
            *own[:2],
            known[..., window:] - 1,
            3 * weeks[..., window : window + 1].clamp(max=0.33),
            2 * days[..., window : window + 1].clamp(max=0.5),
        ]
        # Saturating weights keep one station from dominating the city's totals.
        say = root.clamp(max=12) * known
        volume = torch.cat([say[..., :window] * seen, say], -1)
        excess = volume * torch.cat([(counts - past) / (past + 1), weekday / (expected + 1)], -1).clamp(-3, 3)
        ahead = torch.stack([expected, unit, 0.3 * expected / unit, *own], -2)[
            :, :, config.targets, :, window:
        ]
        return Description(torch.cat(features, -1).flatten(2), excess.flatten(2), volume.flatten(2), ahead)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width // 2) for _ in range(3))
        self.mix = nn.Linear(width // 2, width)
        self.feed = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, hidden: Tensor, peers: Tensor, bias: Tensor, anyone: Tensor) -> tuple[Tensor, Tensor]:
        """Also returns the first station's attention."""
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(self.attention_norm(hidden)), self.key(peers), self.value(peers))
        )
        weights = (query * query.shape[-1] ** -0.5 @ key.mT + bias.to(query.dtype)).softmax(-1)
        hidden = hidden + self.mix((weights @ value).transpose(1, 2).flatten(2)) * anyone
        return hidden + self.feed(self.feed_norm(hidden)), weights[:, :, 0].mean(1).detach()
