"""The location of the workspace's archive, and its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...events.sources.paths import resolve_local_path
from ...workspace.errors import MorrowError
from ...workspace.formats import parse_last_valid_settings
from ...workspace.paths import Workspace
from ..console import redact_credentials
from ..credentials import reject_credentials_in_settings

REMOTE_NAME = "archive"


class RemoteUnavailableError(MorrowError):
    """The remote is unreachable or denied access."""


def get_remote_options(workspace: Workspace) -> dict[str, Any] | None:
    """Return DVC's options for the archive of `workspace`, or None if it has none."""
    remote, s3_endpoint = read_remote_settings(workspace)
    if not remote:
        return None
    from dvc.config import Config

    reject_credentials_in_settings({"archive.remote": remote, "s3_endpoint": s3_endpoint})
    config = Config(str(workspace.root / ".dvc"))
    set_remote(config, remote if "://" in remote else str(resolve_local_path(remote, workspace.root)), s3_endpoint)
    return config["remote"][REMOTE_NAME]


def read_remote_settings(workspace: Workspace) -> tuple[str, str | None]:
    """Return the remote and the S3 endpoint of `workspace`.

    params.yaml is not validated, so that an error in another setting cannot prevent a rollback from being pushed.
    """
    params = parse_last_valid_settings(workspace, dict)
    archive_params, event_params = (params.get(section) or {} for section in ("archive", "events"))
    return str(archive_params.get("remote") or ""), archive_params.get("s3_endpoint") or event_params.get("s3_endpoint")


def set_remote(config: dict[str, Any], remote: str, s3_endpoint: str | None) -> None:
    """Set the URL `remote` and `s3_endpoint` in the DVC `config`, keeping the remote's other user-defined options."""
    config["core"]["remote"] = REMOTE_NAME
    options = config["remote"].setdefault(REMOTE_NAME, {})
    if options.get("url") != remote:
        options.pop("endpointurl", None)
    options["url"] = remote
    if s3_endpoint and remote.startswith("s3://"):
        options["endpointurl"] = s3_endpoint


def update_remote_settings(workspace: Workspace, remote: str, endpoint: str | None) -> None:
    """Store `remote` and `endpoint` in a clone's settings, whose own values may resolve differently on this machine."""
    from dvc.config import Config
    from dvc.utils.serialize import modify_yaml

    current_options = get_remote_options(workspace) or {}
    if current_options.get("url") != remote or current_options.get("endpointurl", endpoint) != endpoint:
        with modify_yaml(workspace.params_path) as params:
            params["archive"].update(remote=remote, s3_endpoint=endpoint)
        with Config(str(workspace.root / ".dvc")).edit("repo") as config:
            config["remote"].get(REMOTE_NAME, {}).pop("endpointurl", None)
            set_remote(config, remote, endpoint)


@contextmanager
def translate_remote_errors(url: str) -> Iterator[None]:
    """Convert errors from the remote at `url` to RemoteUnavailableError. Remote types share no exception base class."""
    try:
        yield
    except MorrowError:
        raise
    except Exception as error:
        raise RemoteUnavailableError(
            redact_credentials(f"The archive at {url} cannot be used ({type(error).__name__}: {error}). ")
            + "Check archive.remote and its keys; the next run or `morrow restore` then sends what it lacks."
        ) from error
