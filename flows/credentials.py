"""Checks that keep credentials out of git-tracked files. Credentials belong in environment variables."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..workspace.errors import UsageError

VARIABLE_PATTERN = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_SECRET_NAME_REGEX = r"(?:password|passwd|pwd|passphrase|secret\w*|token|sig|signature|api_?key|account_key)"
# These patterns match a URL in which each variable reference has been replaced by `$`.
_URL_CREDENTIAL_PATTERN = re.compile(
    r"://[^/\s:@]*:(?!\$@|\d+/)\S+@"  # user:password@, but not host:port/a@b
    r"|https?://(?!\$?[^/\s:@]*:\$@|\$@)[^/\s]+@"  # A username alone is a token in HTTP, though not in SSH or SQL.
    rf"|://\S*[?&;][\w-]*{_SECRET_NAME_REGEX}=(?!\$(?:&|$))",
    re.IGNORECASE,
)
# A webhook URL authorizes posting, so it is a credential unless it uses a variable or a loopback host.
_SAFE_WEBHOOK_PATTERN = re.compile(r".*\$|https?://(127\.0\.0\.1|localhost|\[::1\])(:\d+)?(/|$)")


def reject_credentials_in_settings(values: Mapping[str, Any]) -> None:
    """Raise UsageError if a string in the nested settings `values` contains a literal credential."""
    for name, text in iter_string_settings(values):
        masked_text = VARIABLE_PATTERN.sub("$", text)
        if _URL_CREDENTIAL_PATTERN.search(masked_text) or (
            name == "approval.webhook" and text and not _SAFE_WEBHOOK_PATTERN.match(masked_text)
        ):
            raise UsageError(
                f"{name} holds a credential, and params.yaml is kept in git. Keep the credential in the environment: "
                "write $NAME in approval.webhook, registry.uri or schedule.server, and use the AWS_ variables for S3."
            )


def reject_credentials_in_remotes(remotes: Mapping[str, Any]) -> None:
    """Raise UsageError if `remotes`, the section of DVC's configuration that a push commits, contains a credential."""
    for name, text in iter_string_settings(remotes):
        if re.search(
            rf"(?<!ask)[._](?:{_SECRET_NAME_REGEX}|connection_string)$", name
        ) or _URL_CREDENTIAL_PATTERN.search(text):
            raise UsageError(
                f"The remote's {name} in .dvc/config is a credential, and that file is kept in git. "
                "Remove it there, and set it with `dvc remote modify --local`."
            )


def iter_string_settings(values: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the value of each string in the nested `values`, whose own dotted name is `name`.

    >>> list(iter_string_settings({"a": {"b": ["x", 1]}, "c": None}))
    [('a.b', 'x')]
    """
    if isinstance(values, str):
        yield name, values
    elif isinstance(values, Mapping):
        for key, value in values.items():
            yield from iter_string_settings(value, f"{name}.{key}" if name else str(key))
    elif isinstance(values, list):
        for value in values:
            yield from iter_string_settings(value, name)
