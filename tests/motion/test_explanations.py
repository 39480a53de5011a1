import asyncio
from dataclasses import replace

import numpy as np
import pytest

from cityahead.operators.events import EventBatch
from cityahead.operators.interfaces import Options
from cityahead.operators.motion.explainer import compute_expected_endpoints
from cityahead.operators.motion.job import JOB
from cityahead.operators.motion.samples import SceneBatch
from cityahead.operators.motion.simulation import simulate_traffic
from tests.driver import assert_close, load_bundled_model, load_model, run_operator
from tests.motion.scenes import build_samples, make_states
from tests.release import get_release_repository

MODEL = load_bundled_model("motion")


def explain_last_tick(events, model=MODEL, **options):
    output = run_operator(
        model, [events], explain=1, prediction_start_ms=events["time"][-1], max_attributions=99, **options
    )
    return {e.entity: (p, e.factors) for p, e in zip(output.predictions, output.explanations, strict=True)}


def make_road(braking):
    """Return a follower at 12 m/s and 4 other cars. The leader has decelerated at `braking` for 1.2 s."""
    rows = []
    for tick in range(20):
        x, slowed = 1.2 * tick, max(0, tick - 7) / 10
        rows += [("follower", tick, x), ("leader", tick, x + 26 - braking * slowed**2 / 2)]
        rows += [("behind", tick, x - 25), ("alongside", tick, x - 4 + 3.5j), ("oncoming", tick, 70 - x + 7j)]
    return make_states(rows)


def test_braking_leader_is_the_top_factor_of_its_follower():
    # The release's weights were trained on car following alone. The bundled ones react to a leader weakly.
    model = load_model("motion", get_release_repository())
    _, factors = explain_last_tick(make_road(braking=6), model)["follower"]
    first, second = [factor for factor in factors if factor.kind == "neighbour"][:2]
    assert (first.agent, first.label) == ("leader", "leader, 22 m ahead")
    assert first is factors[0] and first.along < -1 and first.effect > 3 * second.effect
    [cruising] = [
        factor
        for factor in explain_last_tick(make_road(braking=0), model)["follower"][1]
        if factor.agent == "leader"
    ]
    assert cruising.effect < first.effect / 2


def test_batched_ablation_equals_one_group_at_a_time():
    events, lanes = simulate_traffic(1, agents=14, seconds=2)
    batched = explain_last_tick(events, lanes=lanes)
    assert_close(
        explain_last_tick(events, replace(MODEL, job=replace(JOB, max_batch=3)), lanes=lanes), batched
    )
    adapter, batch = (
        JOB.create_adapter(MODEL.metadata, Options(lanes=lanes)),
        SceneBatch(build_samples(events)[-1:]),
    )
    tensors = adapter.build_inputs(batch)
    outputs = asyncio.run(MODEL.infer(tensors))
    for target in adapter.build_targets(batch, tensors, outputs, np.arange(0, 14, 3)):
        factors = {(f.agent, f.lane, f.ticks_ago): f for f in batched[target.view.agents[target.index]][1]}
        assert {factor.kind for factor in factors.values()} == {"neighbour", "lane", "history"}
        for group in target.build_groups(99):
            # The whole scene, with a masked copy of the agent appended.
            scene = {name: np.concatenate([t, t[:, [target.index]]], 1) for name, t in tensors.items()}
            for name, index in group.mask_indices.items():
                scene[name][0, -1][index] = 0
            shift = (
                compute_expected_endpoints(target.outputs)
                - compute_expected_endpoints(asyncio.run(MODEL.infer(scene)))[0, -1]
            )
            actual = factors[group.factor.agent, group.factor.lane, group.factor.ticks_ago]
            assert (actual.effect, actual.along) == pytest.approx((abs(shift), shift.real), abs=6e-3)


def test_effects_correlate_with_removal_from_the_events():
    events, lanes = simulate_traffic(2, agents=10, seconds=4)
    ablation, pairs = JOB.create_ablation(MODEL.metadata), []
    for prediction, factors in explain_last_tick(events, lanes=lanes).values():
        history = ablation.select_history(EventBatch.concatenate([events, make_road(0)]), prediction)
        assert len(history) == 200
        for factor in factors[:2]:
            if (remaining := ablation.remove_feature(history, prediction, factor)) is None:
                assert factor.kind == "lane"
                continue
            predictions = run_operator(
                MODEL, [remaining], lanes=lanes, prediction_start_ms=events["time"][-1]
            ).predictions
            [shifted] = [p for p in predictions if p.id == prediction.id]
            pairs.append((factor.effect, ablation.compute_distance(prediction, shifted)))
    assert len(pairs) > 8 and np.corrcoef(np.transpose(pairs))[0, 1] > 0.9
