"""Access to source files on S3. It is imported only for an `s3://` path, because s3fs is an optional dependency."""

import os
import time
from collections.abc import Callable
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any

import s3fs
from botocore.exceptions import NoCredentialsError, ParamValidationError, PartialCredentialsError

from ...workspace.errors import UsageError
from ..errors import UNCHANGED_MESSAGE, SourceUnavailableError

RETRY_DELAYS_SECONDS = (1.0, 4.0)
DOWNLOAD_BLOCK_BYTES = 32 << 20
_CONFIGURATION_ERRORS = (ValueError, ParamValidationError, NoCredentialsError, PartialCredentialsError)


class StrictS3FileSystem(s3fs.S3FileSystem):
    """An S3 file system that raises the error of a failed request. fsspec would report the objects as absent."""

    async def _isfile(self, path: str) -> bool:
        try:
            return (await self._info(path))["type"] == "file"
        except FileNotFoundError:
            return False
        except PermissionError:
            if has_magic(path):  # A policy that is limited to a prefix answers 403 for an absent key.
                return False
            raise

    def _walk(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        return super()._walk(path, maxdepth, **options | {"on_error": _raise_unless_absent})


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def create_filesystem(endpoint_url: str | None) -> StrictS3FileSystem:
    """Return a file system with an empty listing cache for the S3 service at `endpoint_url` (None: AWS)."""
    # The MORROW_EVENTS_ variables give the log separate credentials when the AWS_ variables are for the archive.
    key, secret = (os.environ.get(f"MORROW_EVENTS_{name}") or None for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
    return StrictS3FileSystem(key=key, secret=secret, endpoint_url=endpoint_url, skip_instance_cache=True)


def retry_request[Result](url: str, request: Callable[[], Result]) -> Result:
    """Return the result of `request`, which reads `url`, with a retry after each of RETRY_DELAYS_SECONDS.

    Raise UsageError if the URL or the credentials are malformed, and SourceUnavailableError if every attempt fails.
    s3fs, botocore and aiohttp have no common exception type, and set no `errno` for an expired token or a timeout.
    """
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return request()
        except _CONFIGURATION_ERRORS as error:
            raise UsageError(
                f"{url} cannot be read: {error}\nCheck the path in params.yaml, and the S3 credentials."
            ) from error
        except Exception as error:
            if (delay := next(delays, None)) is None:
                raise SourceUnavailableError(
                    f"{url} cannot be read: {str(error) or type(error).__name__}\n"
                    f"{UNCHANGED_MESSAGE} Check the connection and the S3 credentials, and run this again."
                ) from error
            time.sleep(delay)


def download_object(filesystem: StrictS3FileSystem, path: str, target: Path) -> None:
    """Copy the object at `path` in `filesystem` to the local file `target`. An error writing `target` is not retried.

    s3fs requests each block with the object's ETag, so blocks of two versions are never mixed.
    """
    url = f"s3://{path}"
    with retry_request(url, partial(filesystem.open, path, cache_type="none")) as stream, target.open("wb") as output:
        while block := retry_request(url, partial(stream.read, DOWNLOAD_BLOCK_BYTES)):
            output.write(block)
