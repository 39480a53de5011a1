"""The endpoints under /api/v1. Each handler's docstring is its description in the OpenAPI document."""

from importlib.metadata import version
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from cityahead.operators.messages import Explanation, Score
from cityahead.operators.motion.messages import MotionPrediction
from cityahead.operators.timeseries.messages import Forecast
from cityahead.pipeline.dashboard import parameters as p
from cityahead.pipeline.dashboard.accuracy import VersionScores
from cityahead.pipeline.dashboard.alerts import AlertPage
from cityahead.pipeline.dashboard.destinations import Arrivals, DestinationView, OriginList
from cityahead.pipeline.dashboard.entity_list import EntityPage, EntityQuery, list_entities
from cityahead.pipeline.dashboard.history import History, build_history, compute_scores
from cityahead.pipeline.dashboard.lanes import Lane
from cityahead.pipeline.dashboard.message_log import MIN_TIME_MS
from cityahead.pipeline.dashboard.scenes import Frame, ScenePage, SceneView
from cityahead.pipeline.dashboard.sites import Site
from cityahead.pipeline.dashboard.state import DashboardState, JobState, Status
from cityahead.pipeline.dashboard.timeseries import TimeSeriesView
from cityahead.pipeline.dashboard.view import EntityView, View, to_epoch_ms
from cityahead.pipeline.explanations.messages import ExplanationResponse
from cityahead.pipeline.http.access import AccessPolicy
from cityahead.pipeline.http.endpoints import Endpoint
from cityahead.pipeline.http.errors import RequestError
from cityahead.pipeline.http.openapi import build_document

ROOT = "/api/v1"
AnyView = TypeVar("AnyView", bound=View)


class Api:
    def __init__(self, state: DashboardState) -> None:
        self._state, entity = state, f"{ROOT}/{{job}}/entities/{{entity}}"
        self._endpoints = [
            Endpoint(f"{ROOT}/status", self.get_status),
            Endpoint(f"{ROOT}/{{job}}/entities", self.list_entities),
            Endpoint(f"{entity}/forecast", self.get_forecast, (Forecast, MotionPrediction)),
            Endpoint(f"{entity}/history", self.get_history),
            Endpoint(f"{entity}/scores", self.get_entity_scores),
            Endpoint(f"{entity}/explanation", self.explain_forecast, ExplanationResponse),
            Endpoint(f"{entity}/explanations", self.list_explanations, list[Explanation]),
            Endpoint(f"{ROOT}/{{job}}/sites", self.list_sites),
            Endpoint(f"{ROOT}/{{job}}/scores", self.get_scores),
            Endpoint(f"{ROOT}/{{job}}/alerts", self.list_alerts),
            Endpoint(f"{ROOT}/{{job}}/events", self.stream_events, str, "text/event-stream"),
            Endpoint(f"{ROOT}/destination/origins", self.list_origins),
            Endpoint(f"{ROOT}/destination/origins/{{origin}}/arrivals", self.get_arrivals),
            Endpoint(f"{ROOT}/motion/scenes", self.list_scenes),
            Endpoint(f"{ROOT}/motion/scenes/{{scene}}/frame", self.get_frame),
            Endpoint(f"{ROOT}/motion/scenes/{{scene}}/lanes", self.get_lanes),
        ]

    def create_routes(self, access: AccessPolicy) -> list[web.RouteDef]:
        document = Endpoint(f"{ROOT}/openapi.json", self.get_document)
        return [endpoint.create_route(access) for endpoint in (document, *self._endpoints)]

    def get_document(self) -> dict[str, Any]:
        return build_document("cityahead", version("cityahead"), self._endpoints)

    def _get_job_state(self, job: str) -> JobState:
        if not (job_state := self._state.jobs.get(job)):
            raise RequestError(
                404, f"there is no job {job!r}: choose from {', '.join(self._state.jobs)}", "job"
            )
        if job_state.phase == "catching_up":
            raise RequestError(503, f"catching up with the output of {job}", headers={"Retry-After": "1"})
        return job_state

    def _get_view(self, job: str, view_type: type[AnyView]) -> AnyView:
        view = self._get_job_state(job).view
        if isinstance(view, view_type):
            return view
        reason = ", because no card-level data is served" if isinstance(view, DestinationView) else ""
        raise RequestError(404, f"{job} does not have this endpoint{reason}", "job")

    def _get_series_span(self, job: str, entity: str, at: p.At | None) -> tuple[TimeSeriesView, int, int]:
        """Return the view, and the end time and step of `entity` in milliseconds."""
        view = self._get_view(job, TimeSeriesView)
        state = view.get_entity(entity)
        return view, to_epoch_ms(at) if at else state.time_ms, state.step_ms

    def get_status(self) -> Status:
        """The source, and each job's state, retained span, accuracy and lag."""
        return self._state.get_status()

    def list_entities(
        self,
        *,
        job: p.Job,
        at: p.At | None = None,
        channel: p.Channel | None = None,
        horizon: p.Horizon = 1,
        search: p.Search = "",
        faulty: p.Faulty = False,
        sort: p.Sort = "entity",
        recent: p.Recent = 0,
        limit: p.Limit = 100,
        offset: p.Offset = 0,
    ) -> EntityPage:
        """Stations or sensors, with the forecast and the usual level of one channel and horizon."""
        query = EntityQuery(
            at_ms=to_epoch_ms(at) if at else None,
            channel=channel,
            horizon=horizon,
            search=search,
            is_faulty=faulty,
            sort=sort,
            rows=slice(offset, offset + limit),
            recent_count=recent,
        )
        return list_entities(self._get_view(job, TimeSeriesView), query)

    def list_sites(self, *, job: p.Job) -> list[Site]:
        """The coordinates of the stations or sensors, which are empty without --sites."""
        entities = self._get_view(job, TimeSeriesView).entities
        return [site for site in self._state.sites if site.entity in entities]

    def get_forecast(
        self, *, job: p.Job, entity: p.Entity, at: p.At | None = None, scene: p.Scene | None = None
    ) -> msgspec.Raw:
        """The latest prediction message, or the one whose step contains `at`."""
        return msgspec.Raw(self._get_view(job, EntityView).find_prediction(entity, scene, at)[2])

    def get_history(
        self,
        *,
        job: p.Job,
        entity: p.Entity,
        at: p.At | None = None,
        horizon: p.Horizon = 1,
        limit: p.StepCount = 48,
    ) -> History:
        """Observations up to `at`, each with the forecast that was made `horizon` steps earlier."""
        view, end_ms, step_ms = self._get_series_span(job, entity, at)
        return build_history(view.predictions, entity, end_ms, step_ms, horizon, limit)

    def get_entity_scores(
        self, *, job: p.Job, entity: p.Entity, at: p.At | None = None, limit: p.StepCount = 48
    ) -> list[Score]:
        """The errors of the entity's last forecasts up to `at`, by version, channel and horizon."""
        view, end_ms, _ = self._get_series_span(job, entity, at)
        return compute_scores(view.predictions, entity, end_ms, limit)

    async def explain_forecast(
        self,
        *,
        job: p.Job,
        entity: p.Entity,
        at: p.At | None = None,
        channel: p.Channel | None = None,
        scene: p.Scene | None = None,
    ) -> dict[str, Any]:
        """The explanation of the prediction that `forecast` returns, computed now if none was published."""
        view = self._get_view(job, EntityView)
        return await self._get_job_state(job).explanations.explain_entity(view, entity, scene, at, channel)

    def list_explanations(
        self, *, job: p.Job, entity: p.Entity, at: p.At | None = None, limit: p.StepCount = 10
    ) -> list[msgspec.Raw]:
        """The published and the requested explanations up to `at`, newest first."""
        view, end_ms, _ = self._get_series_span(job, entity, at)
        rows = view.explanations.read_messages(entity, MIN_TIME_MS, end_ms, limit)
        return [msgspec.Raw(value) for _, value in rows]

    def get_scores(self, *, job: p.Job, channel: p.Channel | None = None) -> list[VersionScores]:
        """The published scores of all entities together: in total, by horizon and over time."""
        return self._get_job_state(job).accuracy.get_scores(channel)

    def list_alerts(
        self,
        *,
        job: p.Job,
        state: p.AlertState = "raised",
        at: p.At | None = None,
        entity: p.Entity | None = None,
        limit: p.Limit = 100,
        offset: p.Offset = 0,
    ) -> AlertPage:
        """The alerts that are open, or that were open at `at`, or else the cleared ones. Newest first."""
        self._get_view(job, EntityView)
        return self._get_job_state(job).alerts.list_alerts(state, at, entity, slice(offset, offset + limit))

    async def stream_events(
        self,
        request: web.Request,
        *,
        job: p.Job,
        output: p.Output = "predictions",
        entity: p.Entity | None = None,
    ) -> web.StreamResponse:
        """New messages of one output as server-sent events. For motion, `entity` may also be a scene."""
        if output != "scores":
            self._get_view(job, EntityView)
        return await self._get_job_state(job).broadcaster.stream_events(request, output, entity)

    def list_origins(self) -> OriginList:
        """The stations from which enough different cards share a journey."""
        return self._get_view("destination", DestinationView).list_origins()

    def get_arrivals(self, *, origin: p.Origin) -> Arrivals:
        """Where the riders from one station are expected to arrive, and the patterns behind that."""
        return self._get_view("destination", DestinationView).get_arrivals(origin)

    def list_scenes(self, *, limit: p.Limit = 100, offset: p.Offset = 0) -> ScenePage:
        """The scenes, with their retained spans."""
        return self._get_view("motion", SceneView).list_scenes(slice(offset, offset + limit))

    def get_frame(self, *, scene: p.Scene, at: p.At | None = None) -> Frame:
        """The agents of the scene's latest frame, or of its last one up to `at`."""
        return self._get_view("motion", SceneView).build_frame(scene, at)

    def get_lanes(self, *, scene: p.Scene) -> list[Lane]:
        """The scene's lane centre lines, which are empty without --lanes."""
        self._get_view("motion", SceneView).get_latest_time(scene)
        return self._state.lanes.get_lanes(scene)
