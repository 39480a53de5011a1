"""GeoMAN (Liang et al., IJCAI 2018): an LSTM encoder and decoder per sensor, with shared weights.

At each encoder step, local attention weighs the sensor's channels and global attention its neighbours.
The decoder attends to the encoder's states, and takes the external factors.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cityahead.training.sensor.inputs import Scaled, Scaling
from cityahead.training.sensor.recurrent import MESSAGE, Config, Decoder, Encoder, Neighbours
from cityahead.training.timeseries.layers import QuantileNetwork, gather_rows, squashed

SITE = 8
SUMMARY = 128
DROPOUT = 0.15
CALENDAR = 5


class GeoMAN(QuantileNetwork):
    """The default form adds a summary of each sensor's whole window, and a linear path to the forecast."""

    entity_weight_names = ("site.weight",)
    pairs: Tensor
    static: Tensor
    weather: Tensor
    coarsening: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(len(config.targets))
        self.config, self.scaling = config, Scaling(config.scales, config.targets, relative=not config.paper)
        for name, array in (("pairs", config.pairs), ("static", config.static), ("weather", config.outlook)):
            self.register_buffer(name, torch.tensor(array).float())
        channels, targets, window = len(config.scales.logged), len(config.targets), config.window
        self.site = nn.Embedding(len(config.static), SITE)
        nn.init.normal_(self.site.weight, std=0.1)
        site = SITE + config.static.shape[1]
        self.encoder = Encoder(config, channels, site)
        self.decoder = Decoder(config, CALENDAR + 2 * config.outlook.shape[1] + site)
        if not config.paper:
            self.summary = nn.Linear((2 * channels + 2 * targets) * window + site + CALENDAR, SUMMARY)
            averaging = torch.eye(window // config.stride).repeat_interleave(config.stride, 0) / config.stride
            self.register_buffer("coarsening", torch.kron(averaging, torch.eye(2)), persistent=False)
            self.shared = nn.Linear(SUMMARY, MESSAGE)
            self.context = nn.Linear(SUMMARY, config.width)
            self.direct = nn.Linear(SUMMARY, targets * config.horizon)
            self.linear = nn.Parameter(torch.zeros(targets, window, config.horizon))
            nn.init.zeros_(self.direct.weight)

    def forward(
        self,
        values: Tensor,
        mask: Tensor,
        number: Tensor,
        identity: Tensor,
        neighbours: Tensor,
        calendar: Tensor,
        outlook: Tensor,
        outlook_mask: Tensor,
    ) -> tuple[Tensor, Tensor]:
        config, own, others = self.config, neighbours[..., 0], neighbours[..., 1:]
        with torch.autocast(values.device.type, enabled=False):
            scaled = self.scaling(values, mask, number)
        external = float("external" not in config.without)
        site = (
            torch.cat([self.site(number), self.static[number]], -1) * (identity.float() * external)[..., None]
        )
        calendar = (calendar * external)[:, None].expand(-1, number.shape[1], -1, -1)
        given = outlook_mask.float() * external
        weather = torch.cat([squashed((outlook - self.weather[0]) / self.weather[1]) * given, given], -1)
        factors = [calendar, weather.transpose(1, 2), site[:, :, None].expand(-1, -1, config.horizon, -1)]

        def mine(tensor: Tensor) -> Tensor:
            return gather_rows(tensor, own).flatten(0, 1)

        def theirs(tensor: Tensor) -> Tensor:
            return torch.unflatten(gather_rows(tensor, others.flatten(1)), 1, others.shape[1:]).flatten(0, 1)

        present = (others != own[..., None]).float().flatten(0, 1) * theirs(scaled.seen.sum((2, 3)).sign())
        present, pairs = present * ("global" not in config.without), mine(self.pairs[number])
        series, seen = scaled.series[:, :, config.targets], scaled.seen[:, :, config.targets, :, None]
        if config.paper:
            near = Neighbours(theirs(series), theirs(scaled.series.mean(3).flatten(2)), pairs, present, None)
            start = None
        else:
            summary = self._summarise(scaled, site, calendar[:, :, 0])
            series, seen = theirs(series), theirs(seen) * mine(seen)[:, None]
            gap = (series[..., :1] - mine(scaled.series[:, :, config.targets, :, :1])[:, None]) * seen
            about = [theirs(self.shared(summary)), pairs, mine(site)[:, None].expand(-1, pairs.shape[1], -1)]
            coarse = (scaled.series.flatten(3) @ self.coarsening).flatten(2)
            around = (present / present.sum(1, keepdim=True).clamp(min=1))[:, None] @ theirs(coarse)
            series = torch.cat([gap, series[..., 1:]], -1)
            near = Neighbours(series, torch.cat(about, -1), pairs, present, around[:, 0])
            start = self.context(mine(summary)).tanh()
        states, state, spatial = self.encoder(mine(scaled.series), near, start)
        raw, temporal = self.decoder(states, state, mine(torch.cat(factors, -1)), mine(scaled.own)[..., -1])
        raw = raw.unflatten(0, own.shape)
        origin, unit = gather_rows(scaled.origin, own), gather_rows(scaled.unit, own)
        if not config.paper:
            direct = self.direct(gather_rows(summary, own)).unflatten(-1, (len(config.targets), -1))
            linear = torch.einsum("bstw,twh->bsth", gather_rows(scaled.own, own), self.linear)
            origin = origin + unit * (direct + 0.3 * linear)
        steps = temporal[..., None].expand(-1, -1, config.stride).flatten(1) / config.stride
        attention = torch.cat([spatial, steps], -1).unflatten(0, own.shape)[:, 0]
        return self.quantiles(raw, origin, unit), attention

    def _summarise(self, scaled: Scaled, site: Tensor, calendar: Tensor) -> Tensor:
        gaps = scaled.seen[:, :, self.config.targets] - 1
        parts = [scaled.series.flatten(2), scaled.own.flatten(2), gaps.flatten(2), site, calendar]
        return functional.dropout(self.summary(torch.cat(parts, -1)).relu(), DROPOUT, self.training)
