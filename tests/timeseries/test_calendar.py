"""Steps over clock changes, and working weekends."""

import numpy as np
import pytest

from cityahead.operators.calendar import Calendar
from cityahead.operators.events import DAY_MS, HOUR_MS
from cityahead.operators.flow.profiles import SlotCalendar
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.registry import find_job
from cityahead.operators.timeseries.settings import Timeline
from cityahead.pipeline.model_settings import build_initial_metadata
from tests.timeseries.support import make_metadata

ZONES = ["America/New_York", "Europe/Berlin", "Australia/Sydney", "Asia/Kolkata", "UTC"]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("step_ms", [DAY_MS, 6 * HOUR_MS, HOUR_MS])
def test_steps_start_on_the_wall_clock_all_year(zone, step_ms):
    metadata = make_metadata("flow", step_ms=step_ms, timezone=zone)
    timeline, times = Timeline(metadata), parse_epoch_ms("2027-01-01T00:10:00Z") + np.arange(8760) * HOUR_MS
    steps = timeline.get_steps(times)
    starts = timeline.get_start_times(steps)
    assert not (Calendar(metadata).to_local_time(starts) % step_ms).any()
    assert ((starts <= times) & (times < timeline.get_start_times(steps + 1))).all()


@pytest.mark.parametrize(
    ("zone", "offset_hours"), [("America/New_York", -4), ("Europe/Berlin", 2), ("Asia/Kolkata", 5.5)]
)
@pytest.mark.parametrize("step_ms", [DAY_MS, 3 * HOUR_MS, HOUR_MS])
def test_steps_keep_the_numbers_that_stored_state_has(zone, offset_hours, step_ms):
    times = parse_epoch_ms("2027-07-01T00:00:00Z") + np.arange(96) * HOUR_MS // 2
    steps = Timeline(make_metadata("flow", step_ms=step_ms, timezone=zone)).get_steps(times)
    assert (steps == (times + int(offset_hours * HOUR_MS) % step_ms) // step_ms).all()


@pytest.mark.parametrize("is_file", [False, True])
def test_a_working_weekend_has_the_slots_of_a_workday(tmp_path, is_file):
    (path := tmp_path / "days.csv").write_text("date,name\n2019-02-02,workday\n2019-02-05,Spring Festival\n")
    base = build_initial_metadata(find_job("flow"), "Asia/Shanghai", str(path) if is_file else "CN", (), None)
    metadata = build_initial_metadata(find_job("flow"), None, None, (), base)
    metadata.step_ms = HOUR_MS
    days = ["2019-01-30", "2019-02-02", "2019-01-27", "2019-02-05"]
    times = np.array([parse_epoch_ms(f"{day}T08:00:00+08:00") for day in days])
    calendar = Calendar(metadata)
    assert calendar.is_workday(calendar.to_local_time(times)).tolist() == [True, True, False, False]
    wednesday, working_saturday, sunday, holiday = (
        SlotCalendar(metadata).get_slots(Timeline(metadata).get_steps(times)).tolist()
    )
    assert working_saturday == wednesday != sunday == holiday
