"""A site's training, and what it keeps for itself when the job ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fedq.contract import Charge, SiteContext, Weights
from fedq.errors import FedqError
from fedq.privacy.noise import Noise
from fedq.runtime.exports import write_json
from fedq.tasks.collinear import Stretched
from fedq.tasks.fitting import Fitter, penalty_for
from fedq.tasks.messages import Preparation
from fedq.tasks.metrics import measure
from fedq.tasks.model import Model
from fedq.tasks.network import Examples, Network
from fedq.tasks.schema import FORMAT
from fedq.tasks.sgd import dp_sgd


@dataclass
class TableLearner:
    context: SiteContext
    prepared: Preparation
    train: Examples
    held_out: Examples
    samples: int
    charge: Charge | None
    notes: Mapping[str, bytes]

    def fit(self, weights: Weights) -> Weights:
        self._check(weights)
        if self.charge is None:
            # Under DP even an empty table answers, with noise.
            return self._fitter.update(weights) if len(self.train) else weights
        if (stretched := self._stretched) is None:
            return self._dp_sgd(weights, self.train, self.charge)
        return stretched.leave(
            self._dp_sgd(stretched.enter(weights), stretched.examples, self.charge)
        )

    def finish(self, weights: Weights) -> None:
        self._check(weights)
        if not len(self.train):
            return
        schema, folder = self.prepared.schema, self.context.folder
        personalised = self._fitter.personalise(weights)
        Model(personalised, schema.metadata()).save(folder / "personalised")
        if len(self.held_out):
            local = self._fitter.alone()
            models = {"local": local, "federated": weights, "personalised": personalised}
            results = {name: measure(schema, w, self.held_out) for name, w in models.items()}
            comparison = {"format": FORMAT, "rows": len(self.held_out), **results}
            write_json(folder / "comparison.json", comparison)

    def _dp_sgd(self, weights: Weights, examples: Examples, charge: Charge) -> Weights:
        network = Network(weights, self.prepared.schema.link)
        dp_sgd(
            network,
            examples,
            charge,
            Noise(self.context.entropy),
            clip=self.prepared.clip,
            learning_rate=self.prepared.learning_rate,
            samples=self.samples,
            penalty=penalty_for(self.prepared.schema, self.context.job.training),
        )
        return network.weights

    def _check(self, weights: Weights) -> None:
        if not self.prepared.schema.fits(weights):
            raise FedqError("The aggregator sent weights of another shape than the job's model.")

    @cached_property
    def _stretched(self) -> Stretched | None:
        stretch = self.prepared.stretch
        return Stretched(stretch, self.prepared.schema, self.train) if stretch else None

    @cached_property
    def _fitter(self) -> Fitter:
        seed = int.from_bytes(self.context.entropy(16))
        return Fitter(self.train, self.prepared.schema, self.context.job.training, seed)
