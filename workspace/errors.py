"""User-facing exceptions and their exit codes."""


class MorrowError(Exception):
    """An error whose message is written for the user."""

    exit_code = 1


class UsageError(MorrowError):
    """Invalid arguments or settings."""

    exit_code = 2


class DataValidationError(MorrowError):
    """The data failed validation. Nothing was changed."""

    exit_code = 3


class GateNotPassedError(MorrowError):
    """The gate did not pass the candidate."""

    exit_code = 4


class PrefectUnavailableError(MorrowError):
    """Prefect's server failed while it was in use."""


class RegistryUnavailableError(MorrowError):
    """MLflow's server or database cannot be used."""


class MissingArtifactError(MorrowError):
    """A version's files are in neither DVC's cache nor its remote."""
