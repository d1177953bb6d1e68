"""The online store's exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...workspace.errors import MorrowError


class StoreUnavailableError(MorrowError):
    """The online store cannot be read or written."""


class StoreChangedError(StoreUnavailableError):
    """The generation that was being read is no longer in the online store."""

    def __init__(self) -> None:
        super().__init__("The opened generation is no longer in the online store. Call Recommender.open() again.")


class StoreCorruptError(StoreUnavailableError):
    """Some of the online store's data is corrupt or missing. Its other rows may still be readable."""

    @classmethod
    def from_cause(cls, cause: object) -> StoreCorruptError:
        """Return an error whose message gives `cause` and the command that repairs the store."""
        return cls(f"The online store is corrupt: {cause}. `morrow restore` rebuilds it.")


@contextmanager
def translate_decoding_errors(*error_types: type[BaseException]) -> Iterator[None]:
    """Convert `error_types` to StoreCorruptError. The message omits the error's text, which may quote a user's data."""
    try:
        yield
    except error_types as error:
        raise StoreCorruptError.from_cause(f"a value cannot be decoded ({type(error).__name__})") from error
