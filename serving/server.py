"""The server process."""

import gc
import logging
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..evaluation.experiments.settings import ExperimentSettings
from ..events.settings import EventSettings
from ..features.online.feast_import import import_feast
from ..features.online.settings import StoreSettings
from ..workspace.conditions import ConditionLimits
from ..workspace.errors import UsageError
from ..workspace.paths import Workspace
from .auth import check_auth_settings
from .settings import TOKEN_VARIABLE, ServingSettings

if TYPE_CHECKING:
    import uvicorn
    from fastapi import FastAPI


def _read_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE) or None


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket listening on `host` and `port`. Call this first, so that invalid options fail before loading."""
    check_auth_settings(host, _read_token())
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host.") from None


def run_server(
    workspace: Workspace,
    listener: socket.socket,
    serving_settings: ServingSettings,
    store_settings: StoreSettings,
    experiment_settings: ExperimentSettings,
    event_settings: EventSettings,
    condition_limits: ConditionLimits,
    print_message: Callable[[str], None],
) -> None:
    """Load the champion of `workspace` and serve requests on the socket `listener` until interrupted.

    `serving_settings`, `store_settings`, `experiment_settings` and `event_settings` are sections of params.yaml.
    `condition_limits` apply to /health and /metrics. `print_message` is called with the startup message.
    """
    import_feast()
    from .app import create_app
    from .model_manager import ModelManager
    from .service import NO_CHAMPION_MESSAGE, RecommendationService

    logger, handler = logging.getLogger(__package__), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)

    model_manager = ModelManager(workspace, store_settings, experiment_settings, condition_limits)
    model_manager.refresh_state()
    host, port = listener.getsockname()[:2]
    app = create_app(
        RecommendationService(workspace, model_manager, serving_settings, event_settings.extra), host, _read_token()
    )
    # A full collection would traverse every object created by importing Feast, and stall a request for 100 ms.
    gc.collect()
    gc.freeze()
    if model_manager.serving_state is None and "champion" not in model_manager.problems:
        logger.warning("%s Until then, requests for items get 503.", NO_CHAMPION_MESSAGE)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print_message(f"Listening on {url}. The API is described at {url}/docs. Ctrl-C stops the server.")
    create_http_server(app).run([listener])


def create_http_server(app: FastAPI) -> uvicorn.Server:
    """Return the Uvicorn server for `app`, which has not been started."""
    import uvicorn

    from . import protocol

    config = uvicorn.Config(
        app,
        http=protocol.LimitedHttpProtocol,
        log_level="warning",
        ws="none",
        timeout_keep_alive=protocol.KEEP_ALIVE_TIMEOUT_SECONDS,
        # The connections have closed by then. This cancels the requests that are still blocked in a thread.
        timeout_graceful_shutdown=protocol.SHUTDOWN_TIMEOUT_SECONDS + 1,
    )
    return uvicorn.Server(config)
