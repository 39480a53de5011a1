"""A GRU with attention over a card's trips, with the paper's head or a copy head."""

import math

import torch
from torch import Tensor, nn

from cityahead.operators.destination.settings import Settings

MASKED_SCORE = -1e4
RECENT_TRIPS = 8
"""With the copy head the GRU reads only these, for the query; attention still covers the whole window."""


class DestinationNetwork(nn.Module):
    """Inputs are [batch, trips + 1], oldest first and padded with station 0; the last column is the new trip.

    Stations above `station_count` are unknown to the model: they share one embedding, yet can be copied.
    """

    def __init__(self, station_count: int, settings: Settings) -> None:
        super().__init__()
        self.station_count, self.has_copy_head = station_count, settings.preset != "paper"
        units = settings.units or (16 if self.has_copy_head else 48)
        self.origin = nn.Embedding(station_count + 1, units)
        self.destination = nn.Embedding(station_count + 1, units)
        self.slot = nn.Embedding(2 * 24, units)
        for table in (self.origin, self.destination, self.slot):
            nn.init.normal_(table.weight, std=0.3)
        self.gru = nn.GRU(units, units)
        self.head = CopyHead(station_count, units) if self.has_copy_head else PaperHead(station_count, units)

    def forward(
        self, origin: Tensor, destination: Tensor, minute: Tensor, workday: Tensor, age: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `attention` [batch, trips + 1, 2] and `evidence`, the arguments of a `Mixture`."""
        origin, destination, minute, workday, age = (x.T for x in (origin, destination, minute, workday, age))
        known_origin = self._mask_unknown_stations(origin)
        known_destination = self._mask_unknown_stations(destination)
        slot = (minute.float() / 60).long() * 2 + workday.long()
        trips = self.origin(known_origin) + self.destination(known_destination) + self.slot(slot)
        if self.has_copy_head:
            relations = compute_relations(origin, destination, minute.float(), workday, age)
            state = self.gru(trips[-RECENT_TRIPS:])[0][-1]
            endpoints = known_origin, known_destination
            attention, evidence = self.head(trips, state, origin[:-1] > 0, relations, *endpoints, slot[-1])
        else:
            attention, evidence = self.head(self.gru(trips)[0], origin[:-1] > 0)
        return attention, evidence

    def _mask_unknown_stations(self, station: Tensor) -> Tensor:
        is_known = station <= self.station_count
        if self.training:
            is_retained = torch.rand(self.station_count + 1, device=station.device) > 0.03
            is_known = is_known & is_retained[station * is_known]
        return station.long() * is_known.long()


def compute_log_likelihood(
    inputs: dict[str, Tensor], attention: Tensor, evidence: Tensor, station: Tensor, has_copy_head: bool
) -> Tensor:
    """Return [batch]: the log-probability that `Mixture` gives to `station` [batch], with gradients."""
    column = station[:, None].long().clamp(max=evidence.shape[-1]) - 1
    if not has_copy_head:
        logits = (attention[:, None, :-1, 0] @ evidence[:, :-1])[:, 0] + evidence[:, -1]
        return logits.log_softmax(-1).gather(1, column)[:, 0]
    endpoints = torch.stack([inputs["destination"][:, :-1], inputs["origin"][:, :-1]], -1)
    copied = (attention[:, :-1] * (endpoints == station[:, None, None])).sum((1, 2))
    # The prior stands for any unknown station outside the window, and then must prefer no known one.
    is_novel = (endpoints != station[:, None, None]).all((1, 2))
    uniformity = (evidence[:, 0] * evidence.shape[-1] + 1e-9).log().mean(1).exp()
    known_prior = evidence[:, 0].gather(1, column)[:, 0]
    prior = torch.where(station <= evidence.shape[-1], known_prior, is_novel * uniformity)
    return (copied + attention[:, -1, 0] * prior + 1e-9).log()


class PaperHead(nn.Module):
    """Evidence is each trip's logits, then the bias: weighted by attention, they sum to the paper's."""

    def __init__(self, station_count: int, units: int) -> None:
        super().__init__()
        self.key, self.query = nn.Linear(units, units), nn.Linear(units, units, bias=False)
        self.score, self.stations = nn.Linear(units, 1, bias=False), nn.Linear(units, station_count)

    def forward(self, states: Tensor, is_present: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.score(torch.tanh(self.key(states[:-1]) + self.query(states[-1])))[..., 0]
        attention = scores.masked_fill(~is_present, MASKED_SCORE).T.softmax(1) * is_present.T
        evidence = states[:-1].transpose(0, 1) @ self.stations.weight.T
        bias = self.stations.bias.expand(evidence.shape[0], 1, -1)
        return nn.functional.pad(attention[..., None], (0, 1, 0, 1)), torch.cat([evidence, bias], 1)


RELATION_COUNT = 14


def compute_relations(
    origin: Tensor, destination: Tensor, minute: Tensor, workday: Tensor, age: Tensor
) -> Tensor:
    """Return [RELATION_COUNT, trips, batch]: features of each past trip relative to the new one."""
    new_origin, last_origin, last_destination = origin[-1], origin[-2], destination[-2]
    hours_apart = (minute[:-1] - minute[-1]).abs() / 60
    days = age[:-1] / 86400
    week_phase = days / 7 - (days / 7).round()
    interval = torch.log1p((age[:-1] - age[1:]).abs() / 600)  # From each trip to the next
    previous_interval = torch.cat([interval[-1:], interval[:-1]])
    previous_origin = torch.cat([origin[:1], origin[:-2]])
    matches = [
        origin[:-1] == new_origin,
        destination[:-1] == new_origin,
        origin[:-1] == last_origin,
        destination[:-1] == last_origin,
        destination[:-1] == last_destination,
        previous_origin == last_origin,
        workday[:-1].int() == workday[-1].int(),
        week_phase.abs() < 0.5 / 7,
    ]
    measures = [
        torch.log1p(4 * torch.minimum(hours_apart, 24 - hours_apart)) / 2,
        torch.exp(-3 * hours_apart),
        torch.log(days + 0.01) / 3,
        (previous_interval - interval[-1]).abs() / 2,
        interval / 3,
        torch.linspace(len(days), 1, len(days), device=days.device).log()[:, None].expand_as(days) / 2,
    ]
    return torch.stack([*(match.float() for match in matches), *measures])


class CopyHead(nn.Module):
    """One softmax over each past trip's destination, each one's origin, and a prior over all stations.

    Attribute names are those of the stored weights: `place` embeds locations, and `crowd` is the prior.
    """

    HIDDEN_SIZE, LOCATION_SIZE, CONTEXT_SIZE = 32, 8, 64

    def __init__(self, station_count: int, units: int) -> None:
        super().__init__()
        self.place = nn.Embedding(station_count + 1, self.LOCATION_SIZE)
        self.related = nn.Linear(RELATION_COUNT + 2, self.HIDDEN_SIZE, bias=False)
        self.remembered = nn.Linear(units, self.HIDDEN_SIZE, bias=False)
        self.origin = nn.Embedding(station_count + 1, self.CONTEXT_SIZE)
        self.slot = nn.Embedding(2 * 24, self.CONTEXT_SIZE)
        for table in (self.place, self.origin, self.slot):
            nn.init.normal_(table.weight, std=0.2)
        self.rider = nn.Linear(units + RELATION_COUNT, self.CONTEXT_SIZE)
        self.query = nn.Linear(self.CONTEXT_SIZE, self.HIDDEN_SIZE)
        self.crowd_score = nn.Linear(self.CONTEXT_SIZE, 1)
        self.score = nn.Sequential(nn.ReLU(), nn.Linear(self.HIDDEN_SIZE, 16), nn.ReLU(), nn.Linear(16, 2))
        self.crowd = nn.Linear(self.CONTEXT_SIZE, station_count)

    def forward(
        self,
        trips: Tensor,
        state: Tensor,
        is_present: Tensor,
        relations: Tensor,
        origin: Tensor,
        destination: Tensor,
        slot: Tensor,
    ) -> tuple[Tensor, Tensor]:
        summary = torch.cat([state, (relations * is_present).mean(1).T], 1)
        context = torch.relu(self.origin(origin[-1]) + self.slot(slot) + self.rider(summary))
        similarity = self.place(origin[-1]) @ self.place.weight.T / math.sqrt(self.LOCATION_SIZE)
        similarities = torch.stack(
            [similarity.gather(1, stations[:-1].T).T for stations in (origin, destination)]
        )
        # Matrices, so that ONNX Runtime adds each term inside its product.
        hidden = torch.addmm(
            self.remembered(trips[:-1].flatten(0, 1)),
            torch.cat([relations, similarities]).flatten(1).T,
            self.related.weight.T,
        )
        hidden = hidden.view(len(is_present), -1) + self.query(context).flatten()
        scores = self.score(hidden.view(-1, self.HIDDEN_SIZE)).view(len(is_present), -1, 2)
        padding_scores = (is_present.float() - 1) * -MASKED_SCORE
        scores = (scores + torch.stack([padding_scores, padding_scores], -1)).transpose(0, 1)
        crowd_score = nn.functional.pad(self.crowd_score(context), (0, 1), value=MASKED_SCORE)
        scores = torch.cat([scores, crowd_score[:, None]], 1)
        return scores.flatten(1).softmax(1).view_as(scores), self.crowd(context).softmax(1)[:, None]
