"""What a built-in task's site and study tell each other, apart from probes."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fedq.names import name_key
from fedq.settings import Positive
from fedq.tasks.budget import MIN_CLIP
from fedq.tasks.collinear import Stretch
from fedq.tasks.panel import GENOTYPES
from fedq.tasks.schema import Column, Schema
from fedq.tasks.settings import Names, TableTask

# 2 adds the class `OTHER`, `Products`, and further surveys of the target.
REVISION = 2

# What a column is summarised as. A feature is an amount unless it turns out to hold text.
Role = Literal["feature", "category", "label"]


class Description(msgspec.Struct, frozen=True):
    """A site's `Profile.description`. It holds nothing that comes from the site's own rows."""

    features: Names
    # Federation-wide summaries that earlier jobs gave it.
    known: tuple[Column, ...] = ()
    # A study goes by the lowest. Profiles are stored, so one that is resumed after an upgrade
    # still asks the questions whose outcomes it has.
    revision: int = 1


class Preparation(msgspec.Struct, frozen=True):
    schema: Schema
    # For DP-SGD. Any values are equally private, since the noise follows the clip.
    clip: Annotated[float, Meta(ge=MIN_CLIP, le=1e15)] = 1.0
    learning_rate: Positive = 1.0
    # Whether the summaries came from this federation's sums, and so are worth keeping.
    summed: bool = True
    stretch: Stretch | None = None

    def __post_init__(self) -> None:
        amounts = {column.name for column in self.schema.features if column.levels is None}
        if self.stretch and (self.schema.hidden or not amounts.issuperset(self.stretch.names)):
            raise ValueError("only a linear model's amounts can be stretched")


def roles(task: TableTask, features: tuple[str, ...]) -> dict[str, Role]:
    """The columns that need a summary."""
    categories = {name_key(name) for name in task.categories}
    found: dict[str, Role] = {n: "category" if n in categories else "feature" for n in features}
    found.pop(GENOTYPES, None)
    if not task.classifies:
        found[name_key(task.target)] = "feature"
    elif not task.stated_labels:
        found[name_key(task.target)] = "label"
    return found
