"""The dashboard in headless Chromium."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_HALF_UP, Context
from urllib.parse import urlencode

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.conftest import CARD_PREFIX, MARKUP
from tests.dashboard.messages import encode_forecast
from tests.dashboard.process import DashboardProcess
from tests.services.process import find_free_port

expect.set_options(timeout=30_000)
TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def page(browser, dashboard):
    """Fails the test on a dialog, a script error, or a request to anywhere but loopback."""
    page, errors = browser.new_page(base_url=dashboard.url, timezone_id="UTC"), []
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", errors.append)
    page.on(
        "console", lambda m: m.type == "error" and "Failed to load" not in m.text and errors.append(m.text)
    )
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or errors.append(r.url))
    yield page
    page.close()
    assert errors == []


def format_number(value):
    """Three significant digits, as the browser rounds them."""
    return f"{Context(3, ROUND_HALF_UP).create_decimal(str(value)).normalize():f}"


def call_in_thread(function, *arguments):
    """Playwright's event loop runs in this thread, and the Kafka helpers start their own."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def open_view(page, url="/", **address):
    page.goto(f"{url}#{urlencode(address)}")


@pytest.mark.parametrize(
    ("address", "selector", "scheme"),
    [
        ({}, "#alerts", "dark"),
        ({"job": "sensor"}, "#forecast tbody", "light"),
        ({"job": "flow", "entity": MARKUP}, "#accuracy h2", "dark"),
        ({"job": "destination", "entity": MARKUP}, "#reasons .bars", "light"),
        ({"job": "motion", "entity": MARKUP}, "#reasons .caption", "light"),
    ],
)
def test_view_shows_markup_as_text_fits_a_phone_and_passes_axe(page, address, selector, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 390, "height": 740})
    open_view(page, **address)
    expect(page.locator(selector)).to_contain_text(MARKUP)
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)
    assert page.locator("img").count() == 1  # The logo.
    assert CARD_PREFIX not in page.content()
    if address.get("job") == "motion":
        expect(page.locator("canvas")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Pause").click()
    violations = Axe().run(page).response["violations"]
    assert [
        (v["id"], v["nodes"][0]["html"]) for v in violations if v["impact"] in ("serious", "critical")
    ] == []


def test_table_sorts_and_searches_and_a_tab_remembers_its_entity(page, dashboard):
    open_view(page, job="sensor")
    names = page.locator("#forecast tbody th")
    page.get_by_role("link", name="Forecast", exact=True).press("Enter")
    page.get_by_label("Time ahead").select_option("3")
    expected = [
        item["entity"]
        for item in dashboard.get_json("sensor", "entities", sort="forecast", horizon=3)["entities"]
    ]
    expect(names).to_have_text(expected)
    expect(page.locator("#sites circle")).to_have_count(len(expected) - 1)  # MARKUP has no coordinates.
    page.get_by_label("Search").fill("ONERROR")
    expect(names).to_have_text([MARKUP])
    names.get_by_role("link").click()
    expect(page).to_have_title(f"{MARKUP} · sensor · cityahead")
    page.get_by_role("link", name="Destination").click()
    expect(page.locator("#health .bars li")).to_have_text(["invalid1"])
    page.get_by_role("link", name="Sensor").click()
    expect(page.locator("#forecast h2")).to_have_text(f"Sensors / {MARKUP}")


def test_entity_view_has_its_own_values_error_limit_and_reasons(page, dashboard):
    path = ("flow", "entities", "Opera")
    explained_times = {item["time"] for item in dashboard.get_json(*path, "explanations", limit=100)}
    [*_, at] = (
        p["time"] for p in dashboard.get_json(*path, "history")["points"] if p["time"] not in explained_times
    )
    prediction, scores = (dashboard.get_json(*path, part, at=at) for part in ("forecast", "scores"))
    open_view(page, job="flow", entity="Opera", channel="pickups", at=at)
    forecast, low, high = (
        format_number(prediction[part]["pickups"][0]) for part in ("forecast", "low", "high")
    )
    expect(page.locator("#values tbody tr").first).to_contain_text(f"30 min{forecast}{low} to {high}")
    [mae] = [s["model"]["mae"] for s in scores if (s["channel"], s["horizon"]) == ("pickups", 1)]
    expect(page.locator("#accuracy tbody b").first).to_have_text(format_number(mae))

    chart, limit = page.locator("#forecast .chart"), "Limit of crowding 90"
    chart.press("ArrowRight")
    expect(chart.locator(".tooltip div")).to_have_text(
        [limit, f"Forecast {forecast}", f"80% interval {low} to {high}"]
    )
    chart.press("ArrowLeft")
    expect(chart.locator(".tooltip div")).to_have_text(
        [limit, re.compile("Forecast 30 min before"), re.compile("Observed")]
    )

    page.get_by_role("button", name="Explain this forecast").click()
    expect(page.locator("#reasons button")).to_be_hidden()
    [factor, *_] = dashboard.get_json(*path, "explanation", at=at, channel="pickups")["factors"]
    expect(page.locator("#reasons .label").first).to_have_text(factor["label"])


@pytest.mark.parametrize("job", ["flow", "destination", "motion"])
def test_unknown_entity_shows_no_other_entitys_figures(page, job):
    open_view(page, job=job, entity=MARKUP)
    expect(page.locator("#forecast")).to_be_visible()
    open_view(page, job=job, entity="Nowhere")
    expect(page.get_by_role("alert")).to_contain_text("'Nowhere'")
    expect(page.locator("#view")).to_be_empty()


def test_scene_plays_pauses_steps_and_keeps_following_an_absent_agent(page, dashboard):
    def get_canvas_image():
        return page.locator("canvas").evaluate("canvas => canvas.toDataURL()")

    open_view(page, job="motion", entity="Riverside", agent="absent")
    clock = page.locator(".clock")
    expect(page.locator("#forecast")).to_contain_text("Two paths cross")
    expect(clock).not_to_have_text(clock.inner_text())
    page.get_by_role("button", name="Pause").click()
    expect(page).to_have_url(re.compile("agent=absent&at="))
    expect(page.locator("#reasons .caption")).to_have_text("absent is not in this frame.")

    [start] = [
        s["start"] for s in dashboard.get_json("motion", "scenes")["scenes"] if s["scene"] == "Riverside"
    ]
    frame = dashboard.get_json("motion", "scenes", "Riverside", "frame", at=start)
    page.get_by_role("slider").press("Home")
    expect(clock).to_contain_text(f"{start[11:21]} UTC")
    page.get_by_label("Next step").click()
    page.get_by_label("Agent", exact=True).select_option(agent := frame["agents"][0]["entity"])
    expect(page.locator("#reasons .caption")).to_contain_text(re.compile(f"{re.escape(agent)}.*% likely"))
    expect(clock).to_contain_text(f"{frame['next'][11:21]} UTC")
    images = {get_canvas_image()}
    for key in ("+", "ArrowLeft"):
        page.locator("canvas").press(key)
        images.add(get_canvas_image())
    assert len(images) == 3


def test_live_page_logs_in_holds_a_moment_and_recovers_from_a_restart(page, city):
    def produce_hour(hour):
        forecasts = [
            encode_forecast("Opera", hour, forecast=[100 + hour]),
            encode_forecast(
                "Central", hour, 10 if hour == 0 else None, [200 + hour], quality=["stale"] * (hour > 0)
            ),
        ]
        call_in_thread(city.produce, "flow.predictions", [(b"key", forecast) for forecast in forecasts])

    def start_server():
        return DashboardProcess(city.start("dashboard", "--port", port, api_token=TOKEN))

    port, value = find_free_port(), page.locator("#values tbody b")
    call_in_thread(city.create_topic, "flow.predictions", 1)
    for hour in (0, 72):
        produce_hour(hour)
    open_view(page, (server := start_server()).url)
    page.get_by_label("API token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#faults li")).to_have_text(["Central (flow)silent for 3 days"])
    open_view(page, server.url, job="flow", entity="Opera")
    expect(value).to_have_text("172")
    page.get_by_role("button", name="Pause").click()

    server.process.kill()
    expect(page.locator("#notice")).to_contain_text("not current")
    produce_hour(73)
    page.evaluate("location.hash = location.hash.replace('Opera', 'Central')")
    expect(page.locator("#view")).to_be_empty()
    start_server()
    expect(value).to_have_text("272", timeout=60_000)
    page.get_by_role("button", name="Resume").click()
    expect(value).to_have_text("273")
