"""The `[task]`, `[training]` and `[evaluation]` tables of a training job."""

from typing import Annotated, Literal

from msgspec import Meta

from fedq.errors import FedqError
from fedq.settings import Count, NonNegative, Positive, Settings

MAX_FEATURES = 2000
MAX_LEVELS = 200

Names = Annotated[tuple[str, ...], Meta(max_length=MAX_FEATURES)]
Labels = Annotated[tuple[str | int, ...], Meta(min_length=2, max_length=MAX_LEVELS)]
Hidden = Annotated[tuple[Annotated[int, Meta(ge=1, le=4096)], ...], Meta(max_length=8)]


class TableTask(Settings, frozen=True, tag_field="kind"):
    target: str
    features: Names | None = None
    ignore: Names = ()
    # Features whose numbers are codes, not amounts.
    categories: Names = ()
    # The column that says whose row it is.
    id: str | None = None
    # For genotypes: A/T and C/G SNPs can be lined up only if all sites use one strand.
    palindromes: Literal["drop", "strand"] = "drop"

    @property
    def classifies(self) -> bool:
        return isinstance(self, ClassTask) and not (isinstance(self, MlpTask) and self.regression)

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.hidden if isinstance(self, MlpTask) else ()

    @property
    def stated_labels(self) -> tuple[str, ...]:
        return tuple(map(str, self.labels or ())) if isinstance(self, ClassTask) else ()


class LinearTask(TableTask, frozen=True, tag="linear"):
    pass


class ClassTask(TableTask, frozen=True):
    labels: Labels | None = None


class LogisticTask(ClassTask, frozen=True, tag="logistic"):
    def __post_init__(self) -> None:
        if self.labels and len(self.labels) != 2:
            raise FedqError(
                "A logistic model has two labels, the negative and then the positive.",
                'For more, use kind = "softmax".',
            )


class SoftmaxTask(ClassTask, frozen=True, tag="softmax"):
    pass


class MlpTask(ClassTask, frozen=True, tag="mlp"):
    hidden: Hidden = (64,)
    # Whether the target is an amount, not a class.
    regression: bool = False


class CustomTask(Settings, frozen=True, tag_field="kind", tag="custom"):
    pass


class Training(Settings, frozen=True):
    updates: Count = 40
    # The rest is for built-in models. None is chosen to suit the model and the data.
    steps: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    batch_size: Count | None = None
    learning_rate: Positive | None = None
    # Each update trains until the site's own loss stops falling.
    converge: bool = False
    l1: NonNegative = 0.0
    l2: NonNegative | None = None
    # FedProx's μ.
    proximal: NonNegative = 0.0

    def __post_init__(self) -> None:
        if self.converge and (self.steps or self.batch_size or self.learning_rate):
            raise FedqError(
                "training.converge chooses its own steps, batch_size and learning_rate.",
                "Remove those settings, or `converge`.",
            )


class Evaluation(Settings, frozen=True):
    holdout: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    every: Count = 10
    # Stop once this many evaluations in a row have not lowered the loss.
    patience: Count | None = None

    def __post_init__(self) -> None:
        if self.patience and not self.holdout:
            raise FedqError(
                "evaluation.patience needs held-out rows to judge by.",
                "Set evaluation.holdout, for example to 0.2.",
            )
