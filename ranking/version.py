"""A trained version: everything that was learned, as objects or in one directory."""

import hashlib
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Self

from ..features.capabilities import LogCapabilities
from ..features.context_encoder import ContextEncoder
from ..features.groups.base import build_day_context
from ..features.learned.artifacts import FeatureArtifacts
from ..features.store import GlobalSnapshot
from ..workspace.components import ComponentStates
from ..workspace.plugin_loader import Plugins
from .day import RankingDay, build_ranking_day
from .engine import QueryEngine
from .feature_groups import BUILTIN_FEATURE_GROUPS
from .policy.model import Policy
from .retrieval.retrievers import create_builtin_retrievers
from .scoring.models import ObjectiveModels
from .scoring.scalarization import RankingWeights
from .settings import CandidateSettings, RankingSettings


@dataclass(frozen=True)
class LearnedInputs:
    """What retrievers and feature groups read: one fit of the policy, the embeddings and the plug-ins."""

    policy: Policy
    feature_artifacts: FeatureArtifacts
    plugins: Plugins
    states: ComponentStates

    def create_engine(
        self,
        snapshot: GlobalSnapshot,
        capabilities: LogCapabilities,
        context_encoder: ContextEncoder,
        settings: CandidateSettings,
        *,
        precompute: bool = False,
    ) -> QueryEngine[RankingDay]:
        """Return the engine of all built-in and plug-in components on the day of `snapshot`.

        `capabilities` and `context_encoder` select the features, and `settings` gives the candidate counts.
        `precompute` is that of `QueryEngine`.
        """
        position_weights = self.feature_artifacts.curve if capabilities.position else None
        day = build_day_context(snapshot, capabilities, context_encoder, position_weights)
        return QueryEngine(
            build_ranking_day(day, self.feature_artifacts, self.policy),
            self.plugins.extend(BUILTIN_FEATURE_GROUPS).values(),
            self.plugins.extend(create_builtin_retrievers(settings)).values(),
            self.states,
            precompute=precompute,
        )


@dataclass(frozen=True)
class Version(LearnedInputs):
    """The learned inputs with the objective `models`, their `weights`, the ranking `settings` and a sampling `seed`."""

    models: ObjectiveModels
    weights: RankingWeights
    settings: RankingSettings
    seed: int

    @classmethod
    def assemble(
        cls, inputs: LearnedInputs, models: ObjectiveModels, weights: RankingWeights, settings: RankingSettings
    ) -> Self:
        """Return the version made of `inputs`, `models`, `weights` and `settings`.

        The seed is derived from `models`, since a version is evaluated before it has a number.
        """
        seed = int.from_bytes(hashlib.sha256(models.model_texts["conversion"].encode()).digest()[:8])
        return cls(**vars(inputs), models=models, weights=weights, settings=settings, seed=seed)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the version that the policy, objectives and weights stages wrote to `directory`."""
        objectives_directory, weights_directory = directory / "objectives", directory / "weights"
        inputs = LearnedInputs(
            Policy.load(directory / "policy" / "current"),
            FeatureArtifacts.load(objectives_directory / "learned"),
            Plugins.load(objectives_directory),
            ComponentStates.load(objectives_directory),
        )
        settings = RankingSettings.model_validate_json((weights_directory / "ranking.json").read_bytes())
        models, weights = ObjectiveModels.load(objectives_directory), RankingWeights.load(weights_directory)
        return cls.assemble(inputs, models, weights, settings)

    @property
    def day(self) -> date:
        """The first day that the version was not trained on."""
        return self.models.summary.day

    @property
    def objectives(self) -> list[str]:
        return self.models.names

    @property
    def impressions(self) -> bool:
        """Whether conversion was trained on logged impressions rather than on retrieved candidates."""
        return self.models.summary.impressions

    @property
    def retention_days(self) -> int:
        return self.models.summary.retention_days
