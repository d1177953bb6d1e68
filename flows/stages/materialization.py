"""Materialization of a run's features to the online store."""

from datetime import date
from typing import TYPE_CHECKING

from ...features.online.feast_import import import_feast
from ...workspace.files import write_text_atomically
from ...workspace.paths import Workspace
from ..settings import Settings

if TYPE_CHECKING:
    from ...features.online.materialization import MaterializationResult


def materialize_features(
    workspace: Workspace, settings: Settings, day: date, *, repair: bool = False
) -> MaterializationResult:
    """Publish the daily aggregates of `workspace` up to `day` through Feast, to the store that `settings` selects.

    With `repair`, the whole store is verified first, and rebuilt if any of it is corrupt.
    """
    import_feast()
    from ...features.online.materialization import materialize_generation

    publication = materialize_generation(workspace, day, settings.store, settings.seed, repair=repair)
    write_text_atomically(workspace.published_date_path, publication.as_of.isoformat())
    return publication
