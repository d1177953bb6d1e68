"""Request handling, independent of HTTP."""

from collections.abc import Callable, Collection
from contextlib import suppress

from ..events.columns import Column
from ..features.online.errors import StoreCorruptError, StoreUnavailableError
from ..features.store import Store
from ..ranking.ids import resolve_item_ids, resolve_user_ids
from ..workspace.errors import MorrowError
from ..workspace.paths import Workspace
from .anonymization import Anonymizer
from .event_log import EventLogWriter
from .metrics import ServerMetrics
from .model_manager import PROBLEM_MESSAGES, ModelManager
from .responses import JsonObject, build_event_records, get_context_columns, rank_request
from .schemas import Event, Health, HealthCondition, RankRequest
from .settings import ServingSettings

NO_CHAMPION_MESSAGE = "There is no champion. See `morrow status`, then `morrow approve V`."


class RecommendationService:
    """Ranks items with the models of `model_manager`, and logs impressions and events in `workspace`.

    `settings` is the `serving` section of params.yaml, and `extra_columns` is `events.extra`.
    """

    def __init__(
        self,
        workspace: Workspace,
        model_manager: ModelManager,
        settings: ServingSettings,
        extra_columns: Collection[str],
    ) -> None:
        self.model_manager, self.settings, self.metrics, self._extra_columns = (
            model_manager,
            settings,
            ServerMetrics(model_manager),
            extra_columns,
        )
        directory, anonymize = workspace.server_log_directory, Anonymizer(workspace).anonymize_records
        self._impression_writer = EventLogWriter(directory, "pages", anonymize, durable=False)
        self._event_writer = EventLogWriter(directory, "events", anonymize, durable=True)

    def handle_request(
        self, request: RankRequest, is_disconnected: Callable[[], bool] = lambda: False
    ) -> JsonObject | None:
        """Return the response body for `request` and log its impressions. Raise MorrowError if no model is loaded.

        If `is_disconnected()` is true before or after ranking, log nothing and return None: nobody will see the items.
        """
        if is_disconnected():
            self.metrics.abandoned_requests.labels("queued").inc()
            return None
        context, state = get_context_columns(request.context, self._extra_columns), self.model_manager.serving_state
        if state is None:
            raise MorrowError(
                PROBLEM_MESSAGES["champion"] if "champion" in self.model_manager.problems else NO_CHAMPION_MESSAGE
            )
        result = None
        # After a store failure only the periodic refresh retries it, so that requests do not each wait for a timeout.
        if "store" not in self.model_manager.problems:
            try:
                request = _resolve_user_id(request, state.store)
                route = state.select_route(request.user_id)
                result = rank_request(request, context, route, self.settings.random_share, degraded=False)
            except StoreCorruptError as error:  # The other users' rows may be intact.
                self.model_manager.report_corrupt_row(request.user_id or "", error)
            except StoreUnavailableError as error:
                self.model_manager.report_problem("store", error)
        if result is None:
            route = state.get_fallback_route()
            result = rank_request(_resolve_user_id(request, route.recommender.store), context, route, 0, degraded=True)
        if is_disconnected():
            self.metrics.abandoned_requests.labels("ranked").inc()
            return None
        if result.body["degraded"]:
            self.metrics.degraded_responses.inc()
        self.metrics.responses.labels(result.body["version"]).inc()
        if (
            request.log
            and self.settings.log_pages
            and result.impressions
            and self._append_records(self._impression_writer, result.impressions)
        ):
            self.metrics.events.labels("impression").inc(len(result.impressions))
        return result.body

    def store_events(self, events: list[Event]) -> int:
        """Write `events` durably and return the number of distinct events. Raise MorrowError if the write fails."""
        if state := self.model_manager.serving_state:
            resolved_events = None
            if "store" not in self.model_manager.problems:
                with suppress(StoreUnavailableError):
                    resolved_events = _resolve_event_ids(events, state.store)
            events = resolved_events or _resolve_event_ids(events, state.get_fallback_route().recommender.store)
        records = build_event_records(events)
        if not self._append_records(self._event_writer, records):
            raise MorrowError(f"{PROBLEM_MESSAGES['log']} None of these events was stored: send them again.")
        for record in records:
            self.metrics.events.labels(record[Column.EVENT]).inc()
        return len(records)

    def get_health(self) -> Health:
        """Return the server's status and its current problems and conditions."""
        state, failed_components = self.model_manager.serving_state, list(self.model_manager.problems)
        problems = [PROBLEM_MESSAGES[component] for component in failed_components] + [NO_CHAMPION_MESSAGE] * (
            not state and "champion" not in failed_components
        )
        conditions = self.model_manager.condition_monitor.conditions
        problems += self.model_manager.condition_monitor.list_problems()
        return Health(
            status="unavailable" if state is None else "degraded" if problems else "ok",
            version=state.champion if state else None,
            as_of=state.as_of if state else None,
            store="down" if "store" in failed_components else "up",
            experiment=state.experiment.name if state and state.experiment else None,
            problems=problems,
            conditions=[HealthCondition(name=condition.name, message=condition.message) for condition in conditions],
        )

    def _append_records(self, writer: EventLogWriter, records: list[JsonObject]) -> bool:
        try:
            writer.append_events(records)
        except (
            OSError,
            ValueError,
            MorrowError,
        ) as error:  # Without valid tombstones, a record could identify an erased user.
            self.model_manager.report_problem("log", error)
            return False
        self.model_manager.report_problem("log", None)
        return True


def _resolve_user_id(request: RankRequest, store: Store) -> RankRequest:
    """Return `request` with its user id as `store` spells it, so that its arm and its logged impressions match."""
    user_id = resolve_user_ids([request.user_id], Column.USER_ID, store).item() or None
    return request if user_id == request.user_id else request.model_copy(update={Column.USER_ID: user_id})


def _resolve_event_ids(events: list[Event], store: Store) -> list[Event]:
    user_ids = resolve_user_ids([event.user_id for event in events], Column.USER_ID, store)
    item_ids = resolve_item_ids([event.item_id for event in events], Column.ITEM_ID, store)
    return [
        event.model_copy(update={Column.USER_ID: user_id or None, Column.ITEM_ID: item_id})
        for event, user_id, item_id in zip(events, user_ids, item_ids, strict=True)
    ]
