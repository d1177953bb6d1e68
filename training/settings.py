"""The sections of params.yaml that determine a model."""

from typing import Annotated, Literal

from pydantic import Field

from ..events.settings import CheckSettings, EventSettings
from ..features.settings import FeatureSettings
from ..ranking.settings import RankingSettings
from ..workspace.sections import SettingsSection

# The other sections of params.yaml, which only the pipeline reads.
PIPELINE_SECTIONS = ("gate", "approval", "schedule", "store", "registry", "archive", "cluster", "serving", "experiment")


class ObjectiveSettings(SettingsSection):
    """The training window and LightGBM hyperparameters of the objective models."""

    training_days: int = Field(29, ge=1, le=365, description="Days of labelled rows that the trees are fitted on.")
    retention_days: int = Field(28, ge=1, le=120, description="A buyer is retained by another order within these days.")
    min_impression_coverage: float = Field(
        0.9,
        ge=0,
        le=1,
        description="The share of those days' orders that logged impressions must have led to, for training to use "
        "them. Below it, conversion and the policy are trained on all orders.",
    )
    max_rows: int = Field(500_000, ge=1000, description="Maximum training rows per objective; more are sampled.")
    trees: int = Field(200, ge=1, le=5000, description="Maximum trees per objective; early stopping may use fewer.")
    learning_rate: float = Field(0.1, gt=0, le=1, description="Shrinkage of each tree.")
    depth: int = Field(8, ge=1, le=16, description="Maximum depth of a tree.")
    leaves: int = Field(31, ge=2, le=64, description="Maximum leaves in a tree.")


class PolicySettings(SettingsSection):
    """The architecture, exploration and training settings of the policy."""

    entropy: float = Field(0.0, ge=0, description="Weight of the entropy bonus. 0 switches it off.")
    boost: float = Field(4.0, ge=1, description="Factor on the return of a surprising order. 1 switches it off.")
    actionable: bool = Field(True, description="Tell the policy's state which earlier orders were surprising.")
    surprise: Literal["topic", "provider"] = Field("topic", description="What must be new for an order to surprise.")
    surprise_days: int = Field(7, ge=1, le=365, description="Days of orders that a surprise is measured against.")
    topics: int | None = Field(None, ge=1, description="Number of topics. Empty: scaled to the catalogue.")
    repeat: bool = Field(True, description="Add the repeat term, on how often and how lately the user ordered an item.")
    trend: bool = Field(True, description="Add the trend term, on the item's recent popularity.")
    discount: float = Field(0.3, ge=0, lt=1, description="What a reward is worth for each day that it lies ahead.")
    top_k: int = Field(16, ge=1, description="K of the top-K off-policy correction.")
    cap: float = Field(20.085537, gt=0, description="Largest importance weight. The default is e cubed.")
    history: int = Field(500, ge=1, description="Maximum days with orders that the state reads for one user.")
    dimensions: int = Field(32, ge=4, le=512, multiple_of=4, description="Size of the state and the embeddings.")
    min_users: int = Field(5, ge=1, description="Users that an item needs to get an embedding of its own.")
    max_items: int = Field(10_000_000, ge=1, description="Maximum embedded items; those with most users are kept.")
    negatives: int = Field(512, ge=1, description="Items sampled to estimate the softmax's normaliser.")
    epochs: float = Field(1.0, gt=0, description="Passes over the history in a fit from scratch.")
    learning_rate: float = Field(0.01, gt=0, le=0.1, description="Peak step size.")
    cold_every_days: int = Field(28, ge=1, description="Days after which the policy is fitted from scratch again.")
    index_from: int = Field(200_000, ge=10_000, description="Embeddings from which retrieval is approximate.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where to train. auto: CUDA when present.")
    processes: int = Field(1, ge=1, le=64, description="Processes that train together. With CUDA, each takes a GPU.")


class ModelSettings(SettingsSection):
    """The settings of `fit`."""

    seed: int = Field(0, ge=0, lt=2**31, description="Seeds everything that is random.")
    plugins: list[Annotated[str, Field(pattern=r"^\w[\w.-]*\.py$")]] = Field(
        [], description="Python files in the workspace's plugins directory that add components, such as [margin.py]."
    )
    events: EventSettings = Field(EventSettings(), description="Where the log is and how to read it.")
    checks: CheckSettings = Field(CheckSettings(), description="What a new day must satisfy.")
    features: FeatureSettings = Field(FeatureSettings(), description="Features.")
    policy: PolicySettings = Field(PolicySettings(), description="The REINFORCE policy that supplies candidates.")
    objectives: ObjectiveSettings = Field(ObjectiveSettings(), description="The boosted trees.")
    ranking: RankingSettings = Field(RankingSettings(), description="How predictions become lists and pages.")
