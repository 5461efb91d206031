"""The `[task]`, `[training]` and `[evaluation]` tables of a training job."""

from fedq.settings import Count, Fraction, Settings


class TableTask(Settings, frozen=True, tag_field="kind"):
    target: str
    features: tuple[str, ...] | None = None


class LinearTask(TableTask, frozen=True, tag="linear"):
    pass


class LogisticTask(TableTask, frozen=True, tag="logistic"):
    pass


class SoftmaxTask(TableTask, frozen=True, tag="softmax"):
    pass


class MlpTask(TableTask, frozen=True, tag="mlp"):
    pass


class CustomTask(Settings, frozen=True, tag_field="kind", tag="custom"):
    pass


class Training(Settings, frozen=True):
    updates: Count = 40


class Evaluation(Settings, frozen=True):
    holdout: Fraction = 0.0
    every: Count = 5
