"""The Prometheus metrics at /metrics."""

import time
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..workspace.conditions import ConditionName
from .model_manager import PROBLEM_MESSAGES, ModelManager

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class ServerMetrics:
    """The server's Prometheus collectors. The gauges read `model_manager` at each scrape."""

    def __init__(self, model_manager: ModelManager) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("morrow_requests", "Requests.", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "morrow_request_seconds", "Request latency.", ["route"], buckets=_LATENCY_BUCKETS_SECONDS, registry=registry
        )
        self.responses = Counter("morrow_answers", "Lists and pages.", ["version"], registry=registry)
        self.degraded_responses = Counter(
            "morrow_degraded_answers", "Responses made without the store.", registry=registry
        )
        self.abandoned_requests = Counter(
            "morrow_abandoned_requests", "Requests whose client disconnected.", ["stage"], registry=registry
        )
        for stage in ("queued", "ranked"):
            self.abandoned_requests.labels(stage)
        self.events = Counter("morrow_events", "Events written to the log.", ["event"], registry=registry)
        gauges = {
            ("store_up", "1 while the online store is available."): lambda: "store" not in model_manager.problems,
            ("champion_version", "The champion; 0 for none."): lambda: (
                state.champion if (state := model_manager.serving_state) else 0
            ),
            ("features_as_of_seconds", "The store's as-of date, in Unix time."): (
                lambda: state.store.global_snapshot.day * 86400 if (state := model_manager.serving_state) else 0
            ),
        }
        for (name, description), read_value in gauges.items():
            Gauge(f"morrow_{name}", description, registry=registry).set_function(read_value)
        problem_gauge = Gauge("morrow_problem", "1 while this part of the server fails.", ["part"], registry=registry)
        for component in PROBLEM_MESSAGES:
            problem_gauge.labels(component).set_function(partial(model_manager.problems.__contains__, component))
        condition_gauge = Gauge(
            "morrow_condition", "1 while /health lists this condition.", ["name"], registry=registry
        )
        for condition_name in ConditionName:
            condition_gauge.labels(condition_name).set_function(partial(_is_active, model_manager, condition_name))


def _is_active(model_manager: ModelManager, name: ConditionName) -> bool:
    return any(condition.name == name for condition in model_manager.condition_monitor.conditions)


class MetricsMiddleware:
    """Records the count and latency of the requests to `app` in `metrics`.

    The label is the route, not the path, so that callers cannot create new time series.
    """

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_and_record_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start)
