"""Redis's eviction policy and persistence files."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from redis import Redis
from redis.exceptions import NoPermissionError, ResponseError

from .errors import StoreUnavailableError

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.05
_BUSY_FIELDS = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")


def check_eviction_policy(client: Redis, location: str) -> None:
    """Raise StoreUnavailableError if the server of `client`, at `location`, has an eviction policy."""
    # Managed servers disable CONFIG. If an ACL denies INFO too, an evicted row is still detected when it is read.
    with suppress(ResponseError):
        if (policy := _read_info(client, "memory").get("maxmemory_policy", "noeviction")) != "noeviction":
            raise StoreUnavailableError(
                f"Redis at {location} has maxmemory-policy {policy}. Set it to noeviction, so that no row is evicted."
            )


def rewrite_persistence_files(client: Redis, location: str) -> None:
    """Rewrite the append-only file and the snapshot of the server of `client`, so that they have no deleted key.

    Raise StoreUnavailableError if a rewrite fails. If the server at `location` denies the commands, as managed servers
    do, log a warning: no retry could succeed.
    """
    try:
        info = _read_info(client, "persistence")
        if info.get("aof_enabled"):
            _run_background_save(client, client.bgrewriteaof, "aof_last_bgrewrite_status", location)
        if info.get("rdb_saves", 1) or info.get("rdb_last_load_keys_loaded", 1) or _has_save_points(client):
            _run_background_save(client, lambda: client.bgsave(schedule=False), "rdb_last_bgsave_status", location)
    except ResponseError as error:
        if not isinstance(error, NoPermissionError) and "unknown command" not in str(error):
            raise
        logger.warning(
            "Redis at %s denies rewriting its files (%s). Have its operator replace its snapshots and append-only "
            "file, which may still contain the erased users.",
            location,
            error,
        )


def _has_save_points(client: Redis) -> bool:
    """Return whether the server writes snapshots, or True if it denies CONFIG."""
    try:
        return any(client.config_get("save").values())  # type: ignore[union-attr]
    except ResponseError:
        return True


def _run_background_save(client: Redis, start_save: Callable[[], object], status_field: str, location: str) -> None:
    """Call `start_save` and wait for its result. A save that is already running forked before the deletion."""
    while True:
        _wait_until_idle(client)
        try:
            start_save()
            break
        except ResponseError as error:
            if not any(text in str(error) for text in ("already in progress", "child process is active")):
                raise
            time.sleep(_POLL_INTERVAL_SECONDS)
    if _wait_until_idle(client).get(status_field) == "err":
        raise StoreUnavailableError(f"Redis at {location} reports {status_field}:err. Its log gives the cause.")


def _wait_until_idle(client: Redis) -> dict[str, object]:
    """Return the persistence section of INFO once no background save is running or scheduled."""
    while any(map((info := _read_info(client, "persistence")).get, _BUSY_FIELDS)):
        time.sleep(_POLL_INTERVAL_SECONDS)
    return info


def _read_info(client: Redis, section: str) -> dict[str, object]:
    return client.info(section)  # type: ignore[return-value]
