"""Time the Python API and the HTTP routes."""

import http.client
import json
import re
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import polars as pl
from morrow.flows.registry.mlflow_registry import MlflowRegistry
from morrow.ranking import Recommender

from .clock import CLOCK, run_command, start_server
from .lower_bounds import CLI_MODULES, MLFLOW_MODULES, RANKING_MODULES, SERVER_MODULES, time_imports
from .workspace_runner import WorkspaceRunner

CALL_COUNT, REQUEST_COUNT, BATCH_SIZE = 50, 200, 200
MODEL_URI = "models:/morrow@champion"
_OPEN_SCRIPT = "import sys; from morrow.ranking import Recommender; Recommender.open(sys.argv[1])"
_LOAD_SCRIPT = f"import sys, mlflow; mlflow.set_tracking_uri(sys.argv[1]); mlflow.pyfunc.load_model('{MODEL_URI}')"


def time_python_api(runner: WorkspaceRunner) -> None:
    """Time the Python API on `runner`'s workspace: model loading in a new process, and other calls after a warm-up."""

    def time_row(row_name: str, measure_seconds: Callable[[], float], lower_bound: Callable[[], float]) -> None:
        if runner.results.is_selected(row_name):
            runner.results.add_timing(row_name, runner.name, measure_seconds(), lower_bound)

    def time_script(script: str, argument: object) -> float:
        return CLOCK.time_call(lambda: run_command([sys.executable, "-c", script, argument]))

    root, tracking_uri = runner.workspace.root, MlflowRegistry(runner.workspace).uri
    time_row(
        "Recommender.open",
        lambda: time_script(_OPEN_SCRIPT, root),
        lambda: time_imports(*RANKING_MODULES, is_optimized=False) + runner.model_read_seconds,
    )
    time_row(
        "mlflow.pyfunc.load_model",
        lambda: time_script(_LOAD_SCRIPT, tracking_uri),
        lambda: (
            time_imports(*MLFLOW_MODULES, "mlflow.pyfunc", "polars", "numba", is_optimized=False)
            + runner.model_read_seconds
        ),
    )
    users, batch = (
        runner.users.sample(size, with_replacement=True, seed=0).to_list() for size in (CALL_COUNT, BATCH_SIZE)
    )
    batch = sorted(set(batch))
    row_names = (
        "Recommender.recommend, one user",
        "Recommender.recommend, a batch",
        "Recommender.page",
        "Recommender.predict",
    )
    if runner.results.is_selected(*row_names):
        recommender = Recommender.open(root)
        pairs = [recommender.retrieve_candidates([user]) for user in runner.users.head(len(runner.feature_matrices))]
        time_row(
            row_names[0], lambda: CLOCK.time_mean_call(recommender.recommend, users), lambda: runner.single_user_seconds
        )
        time_row(
            row_names[1],
            lambda: CLOCK.time_mean_call(recommender.recommend, [batch]),
            lambda: runner.batch_seconds_per_user * len(batch),
        )
        time_row(
            row_names[2], lambda: CLOCK.time_mean_call(recommender.page, users), lambda: runner.single_user_seconds
        )
        time_row(
            row_names[3], lambda: CLOCK.time_mean_call(recommender.predict, pairs), lambda: runner.single_user_seconds
        )

    def time_pyfunc_predict() -> float:
        import mlflow

        mlflow.set_tracking_uri(tracking_uri)
        tables = [pl.DataFrame({"user_id": [user]}).to_pandas() for user in users]
        return CLOCK.time_mean_call(mlflow.pyfunc.load_model(MODEL_URI).predict, tables)

    time_row("PyFuncModel.predict, one user", time_pyfunc_predict, lambda: runner.single_user_seconds)


def time_http_api(runner: WorkspaceRunner) -> None:
    """Time each HTTP route on `runner`'s workspace, with one keep-alive connection and event logging enabled."""
    users = runner.users.sample(REQUEST_COUNT, with_replacement=True, seed=0)
    order = {"event": "order", "item_id": "p1", "timestamp": f"{runner.day}T12:00:00Z", "value": 5.0}
    bodies_by_route = {
        "POST /v1/recommend": [{"user_id": user, "k": 50} for user in users],
        "POST /v1/page": [{"user_id": user} for user in users],
        "POST /v1/events": [{"events": [order | {"user_id": user}]} for user in users],
        **dict.fromkeys(("GET /health", "GET /metrics", "GET /docs", "GET /openapi.json"), [None] * REQUEST_COUNT),
    }
    if not runner.results.is_selected("morrow serve", *bodies_by_route):
        return
    empty_server_command = [
        sys.executable,
        Path(__file__).with_name("empty_server.py"),
        runner.directory / "events.log",
    ]
    with start_server([*runner.base_command, "serve", "--port", 0], "Listening") as (seconds, morrow_address):
        runner.results.add_timing(
            "morrow serve",
            runner.name,
            seconds,
            lambda: time_imports(*CLI_MODULES, *RANKING_MODULES, *SERVER_MODULES) + runner.model_read_seconds,
        )
        with start_server(empty_server_command, "Listening") as (_, empty_server_address):
            for route in filter(runner.results.is_selected, bodies_by_route):
                is_ranking_route = route.endswith(("recommend", "page"))
                seconds, lower_bound = (
                    _time_requests(address, route, bodies_by_route[route])
                    for address in (morrow_address, empty_server_address)
                )
                lower_bound += runner.single_user_seconds if is_ranking_route else 0
                runner.results.add_timing(route, runner.name, seconds, lambda lower_bound=lower_bound: lower_bound)


def _time_requests(address: str, route: str, bodies: list) -> float:
    """Return the mean latency in seconds of sending `bodies` to `route`, on the port that `address` names."""

    def send_request(body: bytes | None) -> None:
        connection.request(*route.split(), body, {"content-type": "application/json"})
        response = connection.getresponse()
        response_body = response.read()
        if response.status != 200 or b'"degraded":true' in response_body:
            sys.exit(f"{route} returned status {response.status}: {response_body[:500]!r}")

    with closing(http.client.HTTPConnection("127.0.0.1", int(re.findall(r":(\d+)", address)[0]))) as connection:
        return CLOCK.time_mean_call(send_request, [body and json.dumps(body).encode() for body in bodies])
