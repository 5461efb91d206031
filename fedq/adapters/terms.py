"""What a trainer may learn of its job, through an optional method `join(terms)`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from fedq.contract import Charge
from fedq.job import Job
from fedq.privacy.accountant import calibrate
from fedq.privacy.noise import Noise


@dataclass(frozen=True)
class Terms:
    job: Job
    # Random bytes: secure when live, seeded in the simulator.
    entropy: Callable[[int], bytes]

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.entropy)

    @property
    def clip(self) -> float:
        return self.job.privacy.clip or 1.0

    def charge(self, rate: float, steps: int) -> Charge:
        """One `fit` of `steps` steps, with the least noise at which all the job's updates fit."""
        privacy, total = self.job.privacy, steps * self.job.training.updates
        noise = calibrate(
            lambda noise: [Charge(rate, noise, total)], privacy.epsilon, privacy.delta
        )
        return Charge(rate, noise, steps)
