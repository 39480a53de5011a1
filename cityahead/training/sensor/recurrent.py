"""GeoMAN's encoder and decoder, with their attention. A row is one sensor at one step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cityahead.operators.events import Array
from cityahead.training.sensor.sites import Scales
from cityahead.training.timeseries.layers import HIDDEN

PRIOR_SHARE = 0.2
SCORING = 16
MESSAGE = 24
MAX_DECODER_STEPS = 24
State = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Config:
    paper: bool
    targets: list[int]
    window: int
    horizon: int
    without: list[str]
    scales: Scales
    pairs: Array
    """[sensors + 1, k, 3]: the geographic prior and the direction of each neighbour."""
    static: Array
    """[sensors + 1, columns]"""
    outlook: Array
    """[2, forecast channels]: their means and deviations."""

    @property
    def width(self) -> int:
        return 64 if self.paper else 48

    @property
    def stride(self) -> int:
        """Steps of the window per step of the encoder."""
        fitting = [stride for stride in range(1, self.window // 6 + 1) if self.window % stride == 0]
        return 1 if self.paper else max(fitting, default=1)

    @property
    def decoder_stride(self) -> int:
        """Steps of the horizon per step of the decoder, which is unrolled in the exported graph."""
        return -(-self.horizon // MAX_DECODER_STEPS)


class Neighbours(NamedTuple):
    series: Tensor
    """[rows, k, targets, window, features]"""
    about: Tensor
    pairs: Tensor
    present: Tensor
    around: Tensor | None
    """Their mean of every channel, by encoder step. The paper's form has none."""


class Attention(nn.Module):
    """v · tanh(W [h; s] + U x + b). The keys' part is the same at every step, so it is computed once."""

    def __init__(self, keys: int, width: int, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.keys, self.query = nn.Linear(keys, size), nn.Linear(2 * width, size, bias=False)
        self.vector, self.enabled = nn.Parameter(torch.randn(size, 1) * size**-0.5), enabled

    def forward(self, keys: Tensor, state: Tensor) -> Tensor:
        if not self.enabled:
            return torch.zeros_like(keys[..., 0])
        return (torch.tanh(keys + self.query(state)[:, None]) @ self.vector)[..., 0]


class LSTM(nn.Module):
    def __init__(self, inputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear((width if n else inputs) + width, 4 * width) for n in range(layers)
        )

    def forward(self, inputs: list[Tensor], state: State) -> State:
        result = []
        for layer, (hidden, cell) in zip(self.layers, state, strict=True):
            admit, forget, emit, news = layer(torch.cat([*inputs, hidden], -1)).chunk(4, -1)
            cell = (forget + 1).sigmoid() * cell + admit.sigmoid() * news.tanh()
            inputs = [emit.sigmoid() * cell.tanh()]
            result.append((inputs[0], cell))
        return result


class Encoder(nn.Module):
    """The paper gives the LSTM each neighbour's weighted value; the default form gives their weighted sum."""

    def __init__(self, config: Config, channels: int, site: int) -> None:
        super().__init__()
        self.config, width, features = config, config.width, 1 if config.paper else 2
        near = len(config.targets) * features
        keys = near * config.window + (channels if config.paper else MESSAGE + 3 + site)
        self.local = Attention(features * config.window, width, SCORING, "local" not in config.without)
        self.channel = nn.Parameter(torch.zeros(channels, SCORING), requires_grad=not config.paper)
        self.spatial = Attention(keys, width, SCORING)
        pooled = (
            config.pairs.shape[1] * near if config.paper else near * config.stride + MESSAGE + 2 * channels
        )
        self.lstm = LSTM(channels * features * config.stride + pooled, width, 2 if config.paper else 1)
        if not config.paper:
            self.message = nn.Linear(keys, MESSAGE)

    def forward(self, series: Tensor, near: Neighbours, start: Tensor | None) -> tuple[Tensor, State, Tensor]:
        """`series` is [rows, channels, window, features]. Returns all states, the last, and attention."""
        config, steps = self.config, self.config.window // self.config.stride
        keys = torch.cat([near.series.flatten(2), near.about], -1)
        local_keys, spatial_keys = self.local.keys(series.flatten(2)), self.spatial.keys(keys)
        kind = local_keys.dtype
        local_keys, present = local_keys + self.channel.to(kind), near.present.to(kind)
        bias = (PRIOR_SHARE * near.pairs[..., 0] + (1 - near.present) * HIDDEN).to(kind)
        own_steps = (series * series.shape[1]).to(kind).flatten(2).unflatten(2, (steps, -1)).unbind(2)
        near_steps = (
            near.series.to(kind).flatten(3).unflatten(3, (steps, -1)).permute(3, 0, 1, 2, 4).flatten(3)
        )
        if near.around is not None:
            around = near.around.unflatten(1, (-1, steps, 2)).transpose(1, 2).flatten(2).unbind(1)
            messages = self.message(keys).relu()
        hidden = local_keys.new_zeros(series.shape[0], config.width) if start is None else start
        state, states, weights = [(hidden, hidden)] * len(self.lstm.layers), [], []
        for step, (own, theirs) in enumerate(zip(own_steps, near_steps.unbind(0), strict=True)):
            query = torch.cat(state[-1], -1)
            alpha = self.local(local_keys, query).softmax(-1)
            beta = ((1 - PRIOR_SHARE) * self.spatial(spatial_keys, query) + bias).softmax(-1) * present
            if config.paper:
                pooled = [(beta[..., None] * theirs).flatten(1) * beta.shape[1]]
            else:
                pooled = [(beta[:, None] @ torch.cat([theirs, messages], -1))[:, 0], around[step]]
            state = self.lstm([(alpha[..., None] * own).flatten(1), *pooled], state)
            states.append(state[-1][0])
            weights.append(torch.cat([alpha, beta], -1).detach())
        return torch.stack(states, 1), state, torch.stack(weights).mean(0)


class Decoder(nn.Module):
    def __init__(self, config: Config, factors: int) -> None:
        super().__init__()
        self.config, width, targets = config, config.width, len(config.targets)
        self.temporal = Attention(width, width, width if config.paper else SCORING)
        stride = config.decoder_stride
        self.lstm = LSTM(targets + width + factors * stride, width, 2 if config.paper else 1)
        self.merge, self.head = nn.Linear(2 * width, width), nn.Linear(width, 3 * targets * stride)
        nn.init.zeros_(self.head.weight)

    def forward(self, states: Tensor, state: State, factors: Tensor, newest: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [rows, targets, 3, horizon], and the mean attention to each encoder step."""
        keys, outputs, weights = self.temporal.keys(states), [], []
        previous = newest.to(keys.dtype)
        last = (torch.arange(states.shape[1], device=states.device) == states.shape[1] - 1).to(keys.dtype)
        horizon, stride = self.config.horizon, self.config.decoder_stride
        factors = nn.functional.pad(factors, (0, 0, 0, -horizon % stride))
        for external in factors.to(keys.dtype).unflatten(1, (-1, stride)).flatten(2).unbind(1):
            if "temporal" in self.config.without:
                weight = last.expand(states.shape[0], -1)
            else:
                weight = self.temporal(keys, torch.cat(state[-1], -1)).softmax(-1)
            context = (weight[:, None] @ states)[:, 0]
            state = self.lstm([previous, context, external], state)
            merged = self.merge(torch.cat([context, state[-1][0]], -1))
            raw = self.head(merged if self.config.paper else merged.relu())
            outputs.append(raw.unflatten(-1, (-1, 3, stride)))
            previous = outputs[-1][..., 1, -1]
            weights.append(weight.detach())
        return torch.cat(outputs, -1)[..., :horizon], torch.stack(weights).mean(0)
