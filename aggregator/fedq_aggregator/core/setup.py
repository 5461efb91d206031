"""What the coordinator decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedq.job import Job
from fedq.protocol.identity import Identity, Roster
from fedq.protocol.messages import Signed


@dataclass(frozen=True)
class AggregatorSetup:
    identity: Identity
    # Every revision of the roster, the current one last.
    rosters: tuple[Roster, ...]
    job: Job
    # The bytes of a model.safetensors to start from. A job that resumes keeps its own.
    earlier_model: bytes | None = field(default=None, repr=False)
    # Start, or resume, only once every site is there, rather than after `timing.wait_s`.
    wait_for_all: bool = False
    # Each site's signed privacy ledger as earlier jobs left it.
    spending: Mapping[str, Signed] = field(default_factory=dict)

    @property
    def roster(self) -> Roster:
        return self.rosters[-1]
