import json
import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cityahead.operators.city import DEMO_START
from cityahead.operators.events import EventBatch
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.motion import windows
from cityahead.operators.motion.settings import MAX_AGENTS
from tests.driver import load_bundled_model, run_operator
from tests.motion.scenes import YEAR_2099, OperatorHarness, group_into_arrays, make_convoy, make_states


def test_tick_closes_when_most_agents_report_a_later_tick():
    harness = OperatorHarness().process_events(make_convoy("abc", [0]), make_convoy("a", [1]))
    assert not harness.samples
    assert harness.process_events(make_convoy("b", [1])).get_predicted_ticks("c") == [0]


def test_a_frame_sent_as_one_array_is_predicted_at_once():
    harness = OperatorHarness()
    for tick, agents in ((0, "abcde"), (1, "a"), (5000, "z")):
        assert (
            harness.process_events(group_into_arrays(make_convoy(agents, [tick]))).get_predicted_ticks(
                agents[0]
            )[-1]
            == tick
        )
        assert harness.operator.get_idle_timeout_ms() is None


def test_idle_timeout_is_zero_once_every_recent_agent_has_reported():
    harness = OperatorHarness().process_events(make_convoy("abc", range(3)), make_convoy("ab", [3]))
    assert harness.operator.get_idle_timeout_ms() == 100
    assert (
        harness.process_events(make_convoy("c", [3])).restart_operator().operator.get_idle_timeout_ms() == 0
    )
    assert harness.flush_windows().get_predicted_ticks("c") == [0, 1, 2, 3]
    assert harness.operator.get_idle_timeout_ms() is None


@pytest.mark.parametrize("rate", [10, 9.99, 25, 5])
def test_jittered_states_are_aligned_to_their_ticks(rate):
    times = (
        np.arange(5 * rate) * 10 / rate + np.random.default_rng(0).uniform(-0.2, 0.2, round(5 * rate)) + 0.25
    )
    harness = (
        OperatorHarness()
        .process_events(make_states([("a", t, 1.5 * t) for t in times.round(2)]))
        .flush_windows()
    )
    _, position, seen = harness.samples[-1].build_tracks()
    ticks = harness.get_predicted_ticks("a")[-1] + np.arange(-19, 1)
    assert seen.sum() >= 10 and not harness.rejected
    np.testing.assert_allclose(position[seen], 1.5 * ticks[seen[0]], atol=1e-6)


def test_gaps_are_masked_and_only_present_agents_are_predicted():
    harness = (
        OperatorHarness()
        .process_events(make_convoy("abc", range(5)), make_convoy("ac", range(5, 8)), make_convoy("ab", [8]))
        .flush_windows()
    )
    agents, _, seen = harness.samples[-1].build_tracks()
    assert agents == ("a", "b")
    assert seen[1].tolist() == [False] * 11 + [True] * 5 + [False] * 3 + [True]


def test_agent_ids_are_scoped_to_their_scene():
    events = EventBatch.concatenate(
        [make_convoy("ab", range(4), "one"), make_convoy("ba", range(2, 4), "two")]
    ).sort_by_time()
    one, two = (
        sample.build_tracks()
        for sample in OperatorHarness().process_events(events).flush_windows().samples[-2:]
    )
    assert (one.seen.sum(), two.seen.sum()) == (8, 4)
    assert (one.positions[0, -1], two.positions[0, -1]) == (3, 3 + 4j)


def test_a_repeat_is_counted_and_a_late_state_only_enters_the_window():
    harness = OperatorHarness().process_events(make_convoy("abc", [0]), make_convoy("ab", [1, 2]))
    published = harness.samples[-1]
    harness.process_events(
        make_convoy("ac", [1]), make_convoy("abc", [2, 3])
    ).restart_operator().flush_windows()
    assert (harness.repeat_count, harness.late_count, harness.rejected) == (3, 1, [])
    assert published.last_frame.agents == ("a", "b") and harness.get_predicted_ticks("c") == [0, 2, 3]
    assert harness.samples[-1].build_tracks().seen[2].sum() == 4


@pytest.mark.parametrize(
    ("agents", "skew"),
    [*product(["xa", "ax", "abxcd"], [YEAR_2099, 600, 12, 1]), *product(["xab", "abxcd"], [-3, -36_000])],
)
@pytest.mark.parametrize("is_idle", [False, True])
def test_one_skewed_clock_makes_no_other_agent_late(agents, skew, is_idle):
    harness = OperatorHarness()
    for tick in range(150):
        harness.process_events(make_convoy(agents, [tick], skews={"x": skew}))
        if is_idle and harness.operator.get_idle_timeout_ms() == 0:
            harness.flush_windows()
    assert harness.flush_windows().get_predicted_ticks("a") == list(range(150))
    assert harness.get_causes() == ({"time_jump"} if abs(skew) > 30 else set())
    assert len(harness.commit_state()) < 50


def test_time_jump_of_one_frame_is_reverted():
    events = EventBatch.concatenate(
        [make_convoy("abc", ticks) for ticks in (range(10), [YEAR_2099], range(10, 30))]
    )
    harness = OperatorHarness().process_events(group_into_arrays(events))
    assert harness.get_predicted_ticks("a") == [*range(10), YEAR_2099, *range(11, 30)]
    assert harness.get_predicted_ticks("c")[11:] == list(range(10, 30)) and len(harness.rejected) == 1


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("later_agents", ["abc", "z"])
def test_scene_is_predicted_again_after_its_camera_was_a_day_ahead(is_live, is_array, later_agents):
    """The wrong clock lasts 10 s, 4 of them without agents."""
    day_ticks, harness = 864_000, OperatorHarness()
    for agents, ticks, skew in (
        ("abc", range(30), 0),
        ("abc", range(30, 60), day_ticks),
        ("abc", range(100, 130), day_ticks),
        (later_agents, range(130, 170), 0),
    ):
        events = make_convoy(agents, ticks, skews=dict.fromkeys(agents, skew))
        events = replace(events, record_timestamps=events["time"] - 100 * skew) if is_live else events
        harness.process_events(group_into_arrays(events) if is_array else events).restart_operator()
    ticks = harness.flush_windows().get_predicted_ticks(later_agents[-1])
    first_tick = 130 if is_live or later_agents == "abc" else 139
    assert [tick for tick in ticks if 130 <= tick < day_ticks] == list(range(first_tick, 170))
    assert (max(ticks) > day_ticks) == (not is_live and later_agents == "abc")


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("is_array", [False, True])
def test_any_minority_of_wrong_clocks_changes_no_other_prediction_ids(is_live, is_array):
    for seed in range(10):
        rng, harness = random.Random(seed), OperatorHarness()
        agents = list("abcdefghi"[: rng.choice([3, 4, 5, 9])])
        wrong_agents = rng.sample(agents, rng.randint(1, (len(agents) - 1) // 2))
        offsets = {agent: rng.choice([1, 2, 12, 40, 864_000]) * rng.choice([-1, 1]) for agent in wrong_agents}
        spans = {agent: sorted(rng.sample(range(-20, 80), 2)) for agent in wrong_agents}
        for tick in range(60):
            skews = {agent: offsets[agent] for agent, (start, end) in spans.items() if start <= tick < end}
            events = make_convoy(rng.sample(agents, len(agents)), [tick], skews=skews)
            events.is_array_end[-1] = is_array
            timestamps = np.full(len(events), DEMO_START + 100 * tick) if is_live else None
            harness.process_events(replace(events, record_timestamps=timestamps))
        harness.flush_windows()
        for agent in set(agents) - set(wrong_agents):
            assert harness.get_predicted_ticks(agent) == list(range(60)), f"seed={seed}"


def test_resent_history_is_not_predicted_twice():
    history = [make_convoy("abc", range(60)), make_convoy("abc", range(1000, 1060))]
    harness = (
        OperatorHarness().process_events(*history).flush_windows().process_events(*history).flush_windows()
    )
    assert harness.get_predicted_ticks("a") == [*range(60), *range(1000, 1060)]
    assert harness.repeat_count + len(harness.rejected) == 3 * 120


@pytest.mark.parametrize("later_agents", ["abcde", "a", "yz"])
def test_watermark_advances_across_long_gaps(later_agents):
    gap_ticks = 2_000_000
    harness = (
        OperatorHarness()
        .process_events(
            make_convoy("abcde", range(20)), make_convoy(later_agents, range(gap_ticks, gap_ticks + 20))
        )
        .flush_windows()
    )
    assert harness.get_predicted_ticks("e")[:20] == list(range(20))
    assert harness.get_predicted_ticks(later_agents[0])[-20:] == list(range(gap_ticks, gap_ticks + 20))
    assert not harness.rejected and harness.samples[20].build_tracks().seen.sum() == len(later_agents)


@pytest.mark.parametrize(("is_live", "end_tick"), [(True, 9), (False, 15)])
def test_single_active_agent_advances_the_watermark(is_live, end_tick):
    events = EventBatch.concatenate([make_convoy("abcde", range(5)), make_convoy("a", range(5, end_tick))])
    harness = OperatorHarness().process_events(
        replace(events, record_timestamps=events["time"]) if is_live else events
    )
    assert harness.get_predicted_ticks("a") == list(range(end_tick - 1))


@pytest.mark.parametrize("gap", [4, 10, 300])
def test_low_rate_is_rejected_without_affecting_other_scenes(gap):
    harness = (
        OperatorHarness()
        .process_events(make_convoy("ab", range(0, 20 * gap, gap), "slow"), make_convoy("ab", range(20)))
        .flush_windows()
    )
    assert harness.get_causes() == {"wrong_rate"} and "10 states a second" in harness.rejected[0].detail
    assert len(harness.get_predicted_ticks("a", "slow")) == 2 and len(harness.get_predicted_ticks("a")) == 20
    assert (
        len(
            harness.process_events(
                make_convoy("ab", range(20 * gap, 20 * gap + 10), "slow")
            ).get_predicted_ticks("a", "slow")
        )
        == 10
    )


def test_a_promoted_paper_preset_raises_the_minimum_rate():
    harness = OperatorHarness().process_events(make_convoy("ab", range(0, 20, 2)))
    assert not harness.rejected
    harness.operator.use_model(ModelMetadata(job="motion", settings={"preset": "paper"}))
    harness.process_events(make_convoy("ab", range(20, 40, 2)))
    assert harness.get_causes() == {"wrong_rate"} and harness.rejected[0].detail.endswith("needs 10")


def test_alternating_low_rate_agents_are_rejected():
    harness = (
        OperatorHarness()
        .process_events(make_states([(f"car-{tick % 10}", tick, tick) for tick in range(100)]))
        .flush_windows()
    )
    assert harness.get_causes() == {"wrong_rate"} and len(harness.samples) == 2


def test_prediction_start_and_stride_skip_samples_but_not_states():
    harness = (
        OperatorHarness(prediction_start_ms=DEMO_START + 2000, prediction_stride=5)
        .process_events(make_convoy("ab", range(40)))
        .flush_windows()
    )
    assert harness.get_predicted_ticks("a") == [20, 25, 30, 35]
    assert [sample.is_scored for sample in harness.samples] == [True, False, True, False]
    assert harness.samples[0].build_tracks().seen.all()


def test_states_beyond_the_agent_and_name_limits_are_rejected():
    names = [f"{number:0256}" for number in range(MAX_AGENTS + 3)]
    harness = (
        OperatorHarness()
        .process_events(make_convoy(names, range(2)), make_convoy(["車" * 100], [1]))
        .flush_windows()
        .restart_operator()
    )
    assert [len(sample.last_frame.agents) for sample in harness.samples] == [MAX_AGENTS] * 2
    assert harness.get_causes() == {"limit"} and len(harness.rejected) >= 4


def test_changelog_holds_only_changed_frames():
    harness = OperatorHarness().process_events(make_convoy("abc", range(50)))
    harness.commit_state()
    changes = harness.process_events(make_convoy("abc", [50])).commit_state()
    assert len(harness.changelog) == 32 and len(changes) == 3


def test_idle_scenes_expire_across_restarts(monkeypatch):
    monkeypatch.setattr(windows, "EXPIRY_TICKS", 100)
    harness, sizes = OperatorHarness(), []
    for number in range(40):
        harness.process_events(
            make_convoy("ab", range(number * 20, number * 20 + 20), f"scene-{number}")
        ).restart_operator()
        sizes.append(len(harness.changelog))
    assert max(sizes) <= 11 * sizes[0]
    assert harness.get_predicted_ticks("a", "scene-0") == list(range(20))
    assert [label.frames for label in harness.labels if label.scene == "scene-0"] == [[], []]


def test_a_scene_in_another_year_expires_no_live_scene(monkeypatch):
    monkeypatch.setattr(windows, "EXPIRY_TICKS", 100)
    harness = OperatorHarness()
    for tick in range(250):
        harness.process_events(make_convoy("a", [tick]), make_convoy("a", [YEAR_2099 + tick], "wrong"))
    assert all(sample.build_tracks().seen.all() for sample in harness.samples[40:])


def test_the_number_of_scenes_is_bounded(monkeypatch):
    monkeypatch.setattr(windows, "MAX_SCENES", 50)
    harness = (
        OperatorHarness()
        .process_events(*(make_convoy("a", [0], f"scene-{number}") for number in range(200)))
        .flush_windows()
        .restart_operator()
    )
    assert len(harness.samples) == 200 and len(harness.changelog) <= 2 * 50


@given(
    st.lists(
        st.tuples(
            st.sampled_from("st"),
            st.sampled_from(["a", "b", "abc", "abcde"]),
            st.sampled_from([0, 0, 0, 0, 1, -2, -50, 20, 500, YEAR_2099]),
            st.sampled_from(["", "", "", "array", "flush"]),
        ),
        min_size=30,
        max_size=90,
    )
)
def test_out_of_order_samples_are_independent_of_restarts_and_other_scenes(script):
    undisturbed, restarted, isolated = OperatorHarness(), OperatorHarness(), OperatorHarness()
    for tick, (scene, agents, error, ending) in enumerate(script):
        events = make_convoy(agents, [tick // 2 + error], scene)
        events = group_into_arrays(events) if ending == "array" else events
        undisturbed.process_events(events)
        for row in range(len(events)):
            restarted.process_events(events.take(slice(row, row + 1))).restart_operator()
        if scene == "s":
            isolated.process_events(events)
        if ending == "flush":
            undisturbed.flush_windows(), restarted.flush_windows(), isolated.flush_windows()
    assert (restarted.samples, restarted.labels, restarted.late_count) == (
        undisturbed.samples,
        undisturbed.labels,
        undisturbed.late_count,
    )
    assert isolated.samples == [sample for sample in undisturbed.samples if sample.scene == "s"]


@pytest.mark.parametrize("seed", range(8))
def test_grouped_states_have_the_effect_of_one_batch_per_state(seed):
    rng = np.random.default_rng(seed)
    rows = [
        (
            f"car-{agent}",
            tick + rng.choice([0, -3, 2, -40, 500], p=[0.92, 0.05, 0.01, 0.01, 0.01]) * (tick > 0),
            rng.random(),
        )
        for tick in range(50)
        for agent in rng.choice(20, rng.integers(1, 21), replace=tick % 7 == 0) + tick // 5
    ]
    events, grouped, single = make_states(rows), OperatorHarness(), OperatorHarness()
    grouped.process_events(events).commit_state()
    for row in range(len(events)):
        single.process_events(events.take(slice(row, row + 1))).commit_state()
    assert len(grouped.samples) > 30 and grouped.late_count and grouped.repeat_count
    for name in ("samples", "labels", "rejected", "late_count", "repeat_count", "changelog"):
        assert getattr(grouped, name) == getattr(single, name), name


def test_state_whose_tick_never_closes_becomes_a_dead_letter():
    rows = [(agent, tick, tick) for tick in range(120) for agent in "abc"]
    rows.insert(9, ("skewed", 10**6, 7 + 2j))
    [dead_letter] = run_operator(
        load_bundled_model("motion"), [make_states(rows)], prediction_start_ms=10**14
    ).dead_letters
    event = json.loads(dead_letter.value)
    assert (dead_letter.cause, event["agent"], event["x"], event["y"]) == ("time_jump", "skewed", 7, 2)
    assert event["time"] == make_states(rows)["time"].max()
