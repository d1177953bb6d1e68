"""The one shape of every error response, whichever layer sends it."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus

from pydantic import BaseModel, Field
from starlette.responses import Response

RETRY_AFTER_SECONDS = 1
# A message or a location may quote a key of the request, which can be as long as the body.
_MAX_QUOTED_LENGTH = 300


class ErrorDetail(BaseModel):
    """The cause of an error."""

    type: str = Field(description="The validation error, such as `missing`, or else the status, such as `not_found`.")
    loc: list[str | int] = Field(description="The path to the invalid field. It is empty for other errors.")
    msg: str


class ErrorResponse(BaseModel):
    """The body of every error response."""

    detail: list[ErrorDetail] = Field(min_length=1, max_length=1, description="The first error.")


def create_error_response(
    status: int,
    message: str,
    headers: Mapping[str, str] | None = None,
    *,
    error_type: str | None = None,
    location: Sequence[str | int] = (),
) -> Response:
    """Return a response with `status`, `headers` and an `ErrorResponse` body. A 503 also gets Retry-After.

    `error_type` defaults to the name of `status`. `location` is the path to the invalid field.
    """
    detail = ErrorDetail(
        type=error_type or HTTPStatus(status).name.lower(),
        loc=[_sanitize_text(part) if isinstance(part, str) else part for part in location],
        msg=_sanitize_text(message),
    )
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS), **(headers or {})}
    return Response(ErrorResponse(detail=[detail]).model_dump_json(), status, headers, "application/json")


def _sanitize_text(text: str) -> str:
    """Return `text` truncated, and with lone surrogates replaced, since UTF-8 cannot encode them."""
    return text[:_MAX_QUOTED_LENGTH].encode(errors="replace").decode()
