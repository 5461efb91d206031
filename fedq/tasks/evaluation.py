"""Federation-wide metrics on held-out rows, from one secure sum.

Exact sums over two different sets of sites would subtract to one site's figures. So a site
gives exact ones to a single team, for good; when that team is not all there, it adds noise.
"""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from fedq.contract import Judgement, Outcome, Question, Sum, Weights
from fedq.errors import Rejected
from fedq.job import MAX_SUM_SITES, Job
from fedq.tasks import metrics
from fedq.tasks.budget import Budget
from fedq.tasks.network import Examples, Floats, Network, initial_weights
from fedq.tasks.probes import FIXED_POINT
from fedq.tasks.schema import Schema

EVALUATE = "evaluation"

# AUC comes from each class's histogram of log odds. Under noise, few bins do better than many.
_EXACT_EDGES = np.linspace(-8, 8, 255)
_NOISED_EDGES = np.array([-3.0, -1.5, -0.6, 0.0, 0.6, 1.5])
_MAX_EXACT_LOSS = 1e5
_MAX_NOISED_LOSS = 4.0
_LEAST_GAIN = 1e-3


class Exam(msgspec.Struct, frozen=True):
    schema: Schema
    vector: bytes  # The network's, as little-endian float32.
    # The sites of an exact sum; None for a noised one.
    team: Annotated[tuple[str, ...], Meta(max_length=MAX_SUM_SITES)] | None

    @property
    def _edges(self) -> Floats:
        return _NOISED_EDGES if self.team is None else _EXACT_EDGES

    @property
    def _max_loss(self) -> float:
        return _MAX_NOISED_LOSS if self.team is None else _MAX_EXACT_LOSS

    @property
    def sensitivity(self) -> float:
        """Of the count, the loss and the hits, a patient moves each by 1; the histogram too."""
        return math.sqrt(2 + (self.schema.link != "identity") + (len(self.schema.labels) == 2))

    def tally(self, examples: Examples) -> Floats:
        """The count, the loss, the hits, and for two classes their histograms."""
        network = Network(initial_weights(self.schema.sizes), self.schema.link)
        if len(self.vector) != network.vector.nbytes:
            raise Rejected("malformed")
        network.vector[:] = np.frombuffer(self.vector, "<f4")
        shares = examples.shares if self.team is None else np.ones(len(examples))
        with np.errstate(all="ignore"):
            scores = np.nan_to_num(network.scores(examples.inputs))
            losses = metrics.row_losses(network.link, scores, examples.targets)
            bins = self._edges.searchsorted(metrics.log_odds(scores))
        losses = np.nan_to_num(losses).clip(0, self._max_loss)
        # Under noise, each row's loss and hit is spread over the whole of -1 to 1.
        totals = [shares.sum(), shares @ (losses * self._slope - self._offset)]
        if network.link != "identity":
            totals.append(shares @ (2.0 * metrics.row_hits(scores, examples.targets) - 1))
        if len(self.schema.labels) == 2:
            size = len(self._edges) + 1
            totals += list(
                np.bincount(bins + size * metrics.is_second(examples.targets), shares, 2 * size)
            )
        return np.array(totals)

    def read(self, totals: Floats) -> dict[str, float]:
        count = float(totals[0])
        loss = np.clip((totals[1] / count + self._offset) / self._slope, 0, self._max_loss)
        found = {"loss": metrics.in_target_units(self.schema, loss)}
        if self.schema.link != "identity":
            found["accuracy"] = float(np.clip((totals[2] / count + 1) / 2, 0, 1))
        if len(self.schema.labels) == 2:
            found |= metrics.auc(*totals[3:].reshape(2, -1))
        return found

    def loss_error(self, count: float, noise: float) -> float:
        """The standard deviation that noise of this size gives the loss."""
        return metrics.in_target_units(self.schema, noise * self.sensitivity / count / self._slope)

    @property
    def _offset(self) -> float:
        return float(self.team is None)

    @property
    def _slope(self) -> float:
        return 2 / _MAX_NOISED_LOSS if self.team is None else 1.0


@dataclass(frozen=True)
class Evaluator:
    job: Job
    schema: Schema
    team: tuple[str, ...]

    def __call__(
        self, weights: Weights, history: list[Mapping[str, float]]
    ) -> Generator[Question, Outcome, Judgement | None]:
        vector = Network(weights, self.schema.link).vector.astype("<f4").tobytes()
        for team in [None] if self.job.private else [self.team[:MAX_SUM_SITES], None]:
            exam = Exam(self.schema, vector, team)
            payload = msgspec.msgpack.encode(exam)
            outcome = yield Question(EVALUATE, payload, team, self.job.groups.min_size)
            if isinstance(outcome, Sum):
                return self._judge(exam, outcome, history)
        return None

    def _judge(
        self, exam: Exam, outcome: Sum, history: list[Mapping[str, float]]
    ) -> Judgement | None:
        totals = outcome.values / FIXED_POINT
        noise = 0 if exam.team else Budget(self.job).evaluation.noise * len(outcome.sites) ** 0.5
        if totals[0] <= 2 * noise * exam.sensitivity:
            return None
        found = exam.read(totals)
        if noise:
            found["loss_noise"] = exam.loss_error(totals[0], noise)
        return Judgement(found, stop=self._stalled([*history, found]))

    def _stalled(self, history: list[Mapping[str, float]]) -> bool:
        """Whether the last few losses were no better than the best before, allowing for noise."""
        patience = self.job.evaluation.patience
        if patience is None or len(history) <= patience:
            return False
        best = min(m["loss"] + m.get("loss_noise", 0) for m in history[:-patience])
        recent = min(m["loss"] - m.get("loss_noise", 0) for m in history[-patience:])
        return recent >= best * (1 - _LEAST_GAIN)
