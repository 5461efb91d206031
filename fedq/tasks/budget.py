"""How a job's privacy budget is shared out, and DP-SGD's defaults."""

import math
from dataclasses import dataclass
from functools import lru_cache

from fedq.contract import Charge
from fedq.errors import FedqError
from fedq.job import Job
from fedq.privacy.accountant import calibrate
from fedq.tasks.network import CURVATURE
from fedq.tasks.schema import Schema

MIN_CLIP = 1e-4  # Far above where float32 rounds coarsely.
PREPARATION_QUESTIONS = 3
# Parts of the budget, measured in 1/σ², which is what adds up across Gaussian releases.
_PREPARATION_SHARE = 0.3
_EVALUATION_SHARE = 0.15
_STEPS = 10
_BATCH = 1024


@dataclass(frozen=True)
class Budget:
    """Without DP the same charges cover the noised sums that stand in for refused exact ones."""

    job: Job

    @property
    def preparation(self) -> Charge:
        return self._part(_PREPARATION_SHARE / PREPARATION_QUESTIONS)

    @property
    def evaluation(self) -> Charge:
        share = _EVALUATION_SHARE if self.job.private else 0.99 - _PREPARATION_SHARE
        return self._part(share / self._evaluations)

    def update(self, samples: int) -> Charge | None:
        """What one update costs at a site with this many patients."""
        if not self.job.private:
            return None
        training, privacy = self.job.training, self.job.privacy
        if training.converge:
            raise FedqError(
                "training.converge takes any number of steps, which no privacy budget covers.",
                "Set training.steps instead, or privacy.dp = false.",
            )
        rate = min(1.0, (training.batch_size or max(_BATCH, samples / 20)) / samples)
        steps = training.steps or _STEPS
        statistics = self.plan(None)
        noise = calibrate(
            lambda noise: (*statistics, Charge(rate, noise, steps * training.updates)),
            privacy.epsilon,
            privacy.delta,
        )
        return Charge(rate, noise, steps)

    def plan(self, update: Charge | None) -> tuple[Charge, ...]:
        times = [(self.preparation, PREPARATION_QUESTIONS)]
        if self.job.evaluation.holdout:
            times.append((self.evaluation, self._evaluations))
        if update:
            times.append((update, self.job.training.updates))
        return tuple(Charge(c.rate, c.noise, c.steps * count) for c, count in times)

    def clip_and_learning_rate(self, schema: Schema, samples: list[int]) -> tuple[float, float]:
        """From public facts alone: the model's shape, the sites' sizes and the budget."""
        training = self.job.training
        # The noise in the federation's mean gradient, over the whole job, for a clip of 1.
        noise = self._whole_noise * math.sqrt(len(samples)) / sum(samples)
        reach = math.sqrt(schema.squared_length)
        # Clipping biases the model, so the less noise there is, the less is clipped.
        room = min(max(0.01 / (noise * reach), 0.5), 3.0 if schema.link == "identity" else 1.5)
        clip = max(self.job.privacy.clip or room * reach * (2 if schema.hidden else 1), MIN_CLIP)
        stable = 0.25 if schema.hidden else 1 / (CURVATURE[schema.link] * (1 + reach))
        # Any faster, and the noise would carry weights far where the loss is flat.
        drift = (0.13 if schema.hidden or schema.link == "identity" else 0.2) * min(1, 5 / reach)
        quiet = drift / (clip * noise * (training.steps or _STEPS) * training.updates)
        return clip, training.learning_rate or min(stable, quiet)

    @property
    def _evaluations(self) -> int:
        return self.job.training.updates // self.job.evaluation.every + 1

    @property
    def _whole_noise(self) -> float:
        """The σ at which one release would spend the whole budget."""
        return _single_release_noise(self.job.privacy.epsilon, self.job.privacy.delta)

    def _part(self, share: float) -> Charge:
        return Charge(1.0, self._whole_noise / math.sqrt(share))


@lru_cache
def _single_release_noise(epsilon: float, delta: float) -> float:
    return calibrate(lambda noise: [Charge(1.0, noise)], epsilon, delta)
