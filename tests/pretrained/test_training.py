"""The example generator, the training loop and the source loaders, at a small scale."""

from itertools import islice

import numpy as np
import pytest
import torch

from cityahead.errors import CityaheadError
from cityahead.operators.events import HOUR_MS
from cityahead.operators.timeseries.pretrained import QUANTILE_LEVELS
from cityahead.training.pretrained.corpus import SeriesGroup, load_corpus, save_corpus
from cityahead.training.pretrained.examples import REAL_COUNT_WEIGHTS, REAL_READING_WEIGHTS, generate_examples
from cityahead.training.pretrained.network import NetworkConfig, PretrainedNetwork
from cityahead.training.pretrained.processes import ProcessSampler
from cityahead.training.pretrained.sources import read_sources
from cityahead.training.pretrained.trainer import TrainingConfig, compute_loss, train_network


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    values = np.random.default_rng(0).poisson(20, (2, 10_000)).astype(np.float32)
    group = SeriesGroup(values, 0, HOUR_MS, ["1970-05-01"])
    path = tmp_path_factory.mktemp("corpus") / "corpus.npz"
    save_corpus(dict.fromkeys(REAL_COUNT_WEIGHTS | REAL_READING_WEIGHTS, group), path)
    return load_corpus(path)


def test_examples_are_finite_and_depend_only_on_the_seed(corpus):
    first, second = (islice(generate_examples(np.random.default_rng(1), corpus, 0.4), 10) for _ in range(2))
    for group, repeated_group in zip(first, second, strict=True):
        np.testing.assert_equal(group, repeated_group)
        assert np.isfinite(group.pop("labels")).any()
        assert all(np.isfinite(tensor).all() for tensor in group.values())


@pytest.mark.parametrize("step_hours", [1 / 60, 1])
def test_relaxation_equals_its_recurrence(step_hours):
    rng = np.random.default_rng(0)
    equilibrium, rate_per_hour = rng.lognormal(size=(2, 3, 500))
    expected = equilibrium.copy()
    for step in range(1, 500):
        retention = np.exp(-rate_per_hour[:, step] * step_hours)
        expected[:, step] += retention * (expected[:, step - 1] - equilibrium[:, step])
    actual = ProcessSampler(rng, 3, 500, step_hours).compute_relaxation(equilibrium, rate_per_hour)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_training_lowers_the_loss_on_unseen_examples(corpus):
    groups = list(islice(generate_examples(np.random.default_rng(2), corpus, 0), 8))
    batch = {name: torch.tensor(np.concatenate([group[name][:16] for group in groups])) for name in groups[0]}
    torch.manual_seed(0)
    network, levels = PretrainedNetwork(NetworkConfig(width=64, layer_count=1)), torch.tensor(QUANTILE_LEVELS)
    initial_loss = compute_loss(network, batch, levels).item()
    config = TrainingConfig(
        update_count=20, batch_size=32, reuse_count=1, real_fraction=0, worker_count=0, should_compile=False
    )
    train_network(network, corpus, config)
    assert compute_loss(network, batch, levels).item() < 0.9 * initial_loss


def test_missing_source_names_its_repository(tmp_path):
    with pytest.raises(CityaheadError, match="od-ms/radverkehr-zaehlstellen"):
        read_sources(tmp_path)
