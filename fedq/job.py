"""A job: what the coordinator asks of the sites. It is data, never code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, to_builtins

from fedq.errors import FedqError
from fedq.gwas.settings import GwasTask, MetaTask
from fedq.settings import Positive, Settings, convert, read_toml
from fedq.tasks.settings import (
    CustomTask,
    Evaluation,
    LinearTask,
    LogisticTask,
    MlpTask,
    SoftmaxTask,
    TableTask,
    Training,
)

MAX_GROUP_SITES = 32
MAX_SUM_SITES = 100

Task = LinearTask | LogisticTask | SoftmaxTask | MlpTask | CustomTask | MetaTask | GwasTask


class Privacy(Settings, frozen=True):
    dp: bool = True
    epsilon: Annotated[float, Meta(ge=0.01, le=100)] = 3.0
    delta: Annotated[float, Meta(ge=1e-10, le=1e-2)] = 1e-5
    clip: Positive | None = None


class Groups(Settings, frozen=True):
    min_size: Annotated[int, Meta(ge=2, le=MAX_GROUP_SITES)] = 3
    mode: Literal["open", "pods"] | None = None
    bits: Literal[32, 16, 8] = 32


class Timing(Settings, frozen=True):
    # How long a start, or a one-off sum, waits for absent sites once enough are there.
    wait_s: Positive = 60.0
    # The least that a group waits on a slow member before the others train on.
    stall_s: Positive = 5.0
    # How long a group, or a one-off sum, may go without progress.
    expire_s: Positive = 86400.0
    # How long a site may leave a question unanswered before it counts as offline.
    silence_s: Positive = 20.0


class Job(Settings, frozen=True):
    task: Task
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    privacy: Privacy = Privacy()
    groups: Groups = Groups()
    timing: Timing = Timing()

    def __post_init__(self) -> None:
        if self.trains and not self.privacy.dp and self.groups.mode is None:
            raise FedqError(
                "privacy.dp = false needs groups.mode, because many sums can reveal one site.",
                'mode = "pods": fixed teams, so only a team\'s sum is ever seen; '
                "each moves at its slowest site's pace.\n"
                'mode = "open": any ready sites, the fastest; '
                "the aggregator can estimate each site's typical update.",
            )

    @property
    def kind(self) -> str:
        return str(self.task.__struct_config__.tag)

    @property
    def trains(self) -> bool:
        return not isinstance(self.task, MetaTask | GwasTask)

    @property
    def private(self) -> bool:
        """Whether differential privacy covers the job. A GWAS releases exact statistics."""
        return self.trains and self.privacy.dp

    @property
    def in_pods(self) -> bool:
        return self.trains and self.groups.mode == "pods"

    def to_table(self) -> dict[str, Any]:
        """Its settings, without those that have no bearing on it."""
        table: dict[str, Any] = to_builtins(self)
        if not self.private:
            table["privacy"] = {"dp": False}
        return {k: v for k, v in table.items() if self.trains or k in ("task", "groups", "timing")}

    def require_sites(self, count: int) -> None:
        if count < self.groups.min_size:
            raise FedqError(
                f"groups.min_size is {self.groups.min_size} but there "
                f"{'is 1 site' if count == 1 else f'are {count} sites'}, so no group could form.",
                "Add sites, or lower groups.min_size. At 2, the least, each site of a group "
                "can work out the other's update.",
            )


def table_task(job: Job) -> TableTask:
    if not isinstance(job.task, TableTask):
        raise FedqError(f"A {job.kind} job does not train a built-in model.")
    return job.task


def parse_job(table: Mapping[str, Any], source: str = "job") -> Job:
    job = convert(table, Job, source)
    asked = table.get("privacy", {})
    if not job.private and (asked.get("dp") or "epsilon" in asked or "delta" in asked):
        why = "privacy.dp is false" if job.trains else "a GWAS releases exact statistics"
        raise FedqError(
            f"{source}: [privacy] sets a budget, but {why}, so nothing would honour it.",
            "Remove the budget" + (", or `dp = false`." if job.trains else "."),
        )
    return job


def read_job(path: Path) -> Job:
    return parse_job(read_toml(path), str(path))
