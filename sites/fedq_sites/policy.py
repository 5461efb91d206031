"""What a site agrees to. A job with DP inside the limits runs; any other waits, or is refused."""

from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta

from fedq.contract import Charge
from fedq.errors import FedqError
from fedq.job import MAX_SUM_SITES, Job
from fedq.kinds import KINDS
from fedq.privacy.accountant import epsilon
from fedq.settings import NonNegative, Settings

Concern = Literal["exact", "no_dp", "open_groups", "small_groups", "budget"]
# Each in plain words.
Concerns = dict[Concern, str]


class Policy(Settings, frozen=True):
    min_group: Annotated[int, Meta(ge=2, le=MAX_SUM_SITES)] = 3
    epsilon: NonNegative = 10.0
    delta: Annotated[float, Meta(ge=1e-10, le=1e-2)] = 1e-5
    exceptions: bool = True
    open_groups_without_dp: bool = True
    kinds: tuple[str, ...] = KINDS
    columns: tuple[str, ...] | None = None
    take_part: bool = True

    def __post_init__(self) -> None:
        if unknown := [kind for kind in self.kinds if kind not in KINDS]:
            raise FedqError(
                f"policy.kinds has `{unknown[0]}`.", f"Choose from: {', '.join(KINDS)}."
            )

    def concerns(self, job: Job, charges: Collection[Charge] = ()) -> Concerns:
        """What the operator must approve. `charges` are the data set's, with all the job's."""
        found: Concerns = {}
        if not job.trains:
            found["exact"] = "It releases exact statistics, without differential privacy."
        elif not job.private:
            found["no_dp"] = "It trains without differential privacy."
            if not job.in_pods:
                found["open_groups"] = (
                    "Its groups are open, so over many sums the aggregator can estimate "
                    "this site's typical update."
                )
        if (size := job.groups.min_size) < self.min_group:
            found["small_groups"] = (
                f"It allows sums of {size} sites, and policy.min_group is {self.min_group}."
                + (" Each of two sites can work out the other's values." if size == 2 else "")
            )
        if job.private and (total := epsilon(charges, self.delta)) > self.epsilon:
            found["budget"] = (
                f"It would bring this data set to ε = {total:.2f}, "
                f"and policy.epsilon is {self.epsilon:g}."
            )
        return found

    def refusals(self, job: Job, concerns: Concerns) -> list[str]:
        """What no approval can allow."""
        found = []
        if job.kind not in self.kinds:
            found.append(f"Its kind, {job.kind}, is not in policy.kinds.")
        if self.columns is not None:
            offered = {name.casefold() for name in self.columns}
            if withheld := [name for name in named_columns(job) if name.casefold() not in offered]:
                found.append(f"It asks for {str(withheld[:20])[1:-1]}, not in policy.columns.")
        if "open_groups" in concerns and not self.open_groups_without_dp:
            found.append(
                "It has open groups without DP, and policy.open_groups_without_dp is false."
            )
        if not self.exceptions:
            found += [why for each, why in concerns.items() if each in ("small_groups", "budget")]
        return found


def named_columns(job: Job) -> list[str]:
    """Only for a clear refusal. The task itself is given no column that is not on offer."""
    single = [getattr(job.task, key, None) for key in ("target", "trait")]
    several = [getattr(job.task, key, None) or () for key in ("features", "covariates")]
    return [name for names in (single, *several) for name in names if name]
