"""A site's half of a GWAS on genotypes. `holders` decides which variants leave, `samples` which
people and covariates, and this module which questions are answered, and how often."""

import math
import os
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import structlog
from blake3 import blake3

from fedq.contract import Charge, Contribution, Learner, Profile, SiteContext, Statement, decode
from fedq.errors import BrokenInvariantError, FedqError, Rejected
from fedq.gwas.census.holders import Holder, Share
from fedq.gwas.census.lists import BY_NAME, VARIANTS, Census
from fedq.gwas.genotypes.sets import open_genotypes
from fedq.gwas.meta.site import Loaded, MetaSite
from fedq.gwas.regression import ancestry, steps
from fedq.gwas.regression.data import FORMAT, SiteData
from fedq.gwas.regression.model import Panel
from fedq.gwas.regression.quality import Usable
from fedq.gwas.regression.steps import META, Components, Remarks, Request, Wrapped
from fedq.gwas.releases import DATA, SITE_COVARIATES, pin
from fedq.gwas.samples.cohort import read_cohort
from fedq.gwas.samples.history import History
from fedq.gwas.settings import GwasTask
from fedq.gwas.sumstats.carriers import Floors
from fedq.gwas.variants import Floats, Mask
from fedq.provisioning.files import write_file
from fedq.tables import name_key

log = structlog.get_logger()


@dataclass(frozen=True)
class _Listed:
    by_name: bool
    haploid: Mask
    holder: Holder


@dataclass(frozen=True)
class _Joined:
    """The site's place in a census."""

    holder: Holder
    share: Share
    panel: Panel


class GwasSite:
    plan: tuple[Charge, ...] = ()

    def __init__(self, context: SiteContext, task: GwasTask) -> None:
        self._context, self._task = context, task
        genotypes = open_genotypes(context.data, context.folder)
        cohort = read_cohort(genotypes, task, context.columns, History(context, genotypes.ids))
        if cohort.left_out:
            log.info("people left out", analysed=cohort.size, **cohort.left_out)
        self._data, self._cohort = SiteData(genotypes, cohort, task, context.folder), cohort
        self.profile = Profile(cohort.size)
        self._listed: _Listed | None = None
        self._joined: _Joined | None = None
        self._meta: tuple[Components | None, MetaSite] | None = None
        self._dropped: dict[str, int] = {}
        self._answered()

    def answer(self, name: str, payload: bytes) -> Contribution | Statement:
        if name == VARIANTS:
            return self._list(payload == BY_NAME).holder.listing(self._remarks().encode())
        if name.startswith(META) and self._task.method == "meta":
            answer = self._answer_meta(name.removeprefix(META), decode(payload, Wrapped))
        elif self._expects(name):
            answer = self._contribute(name, payload)
        else:
            raise Rejected("unknown_question")
        if isinstance(answer, Statement):
            return answer
        return replace(answer, notes={**answer.notes, **self._notes()})

    def learner(self, preparation: bytes) -> Learner:
        raise Rejected("no_training")

    def _notes(self) -> dict[str, bytes]:
        """What later jobs are held to. Raises `Rejected` if this one breaks with an earlier one."""
        context, cohort, trait = self._context, self._cohort, name_key(self._task.trait)
        history = History(context, self._data.genotypes.ids)
        if history.is_near(cohort.chosen):
            raise Rejected("people_near_another_job")
        own = repr(sorted(map(name_key, cohort.site_covariates))).encode()
        return (
            history.notes(cohort.chosen)
            | pin(context, trait, DATA, self._data.sources)
            | pin(context, trait, SITE_COVARIATES, {"names": own})
        )

    def _expects(self, name: str) -> bool:
        if name == steps.ANCESTRY:
            return self._task.pcs > 0
        pooled = (steps.START, steps.SCAN) if self._task.model == "linear" else steps.MAX_ROUNDS
        return self._task.method == "pooled" and name in pooled

    def _remarks(self) -> Remarks:
        cohort = self._cohort
        shareable = cohort.shareable if self._task.method == "pooled" else ()
        return Remarks(cohort.size, shareable, cohort.site_covariates, cohort.coding, self._dropped)

    def _usable(self, by_name: bool) -> Usable:
        usable = self._data.usable(by_name)
        self._dropped = usable.dropped
        log.debug("variants read", usable=len(usable.variants), **usable.dropped)
        return usable

    def _list(self, by_name: bool) -> _Listed:
        if self._listed is None or (by_name and not self._listed.by_name):
            self._listed = self._joined = None
            usable = self._usable(by_name)
            frequency = self._data.quality.means[usable.variants.rows] / 2
            holder = Holder(self._context, name_key(self._task.trait), usable.variants, frequency)
            self._listed = _Listed(usable.variants.by_name, usable.haploid, holder)
        return self._listed

    def _join(self, census: bytes) -> _Joined:
        """Takes a census, or the ID of one that it has been sent, even before a restart."""
        whole = len(census) != blake3.digest_size
        census_id = blake3(census).digest() if whole else census
        if self._joined is None or self._joined.share.census_id != census_id:
            kept = self._context.folder / f"census-{FORMAT}-{census_id.hex()}"
            census = kept.read_bytes() if not whole and kept.exists() else census
            if blake3(census).digest() != census_id:
                raise Rejected("unknown_census")
            listed = self._list(decode(census, Census).by_name)
            share = listed.holder.share(census)
            write_file(kept, census, private=True)
            panel = self._data.panel(listed.haploid, share.rows, share.flipped)
            self._joined = _Joined(listed.holder, share, panel)
        return self._joined

    def _contribute(self, name: str, payload: bytes) -> Contribution:
        request = decode(payload, Request)
        joined, step = self._join(request.census), request.step
        members = joined.share.tally.holders.keys()
        people = request.people
        if people.keys() != members or people[self._context.name] != self._cohort.size:
            raise Rejected("wrong_people")
        if len(set(request.shared) & set(self._cohort.shareable)) < len(request.shared):
            raise Rejected("covariate_not_offered")
        terms = blake3(name.encode() + b"/" + payload).digest()
        self._ration(name, terms, joined.share, step)
        if name == steps.ANCESTRY:
            holders = joined.share.tally.count()
            if (holders[step.slots(holders.size)] < len(members)).any():
                raise Rejected("too_few_holders")
            values = ancestry.multiply(self._task, joined.panel, step, sum(people.values()))
        else:
            if request.components and request.components.census_id != joined.share.census_id:
                raise Rejected("malformed")
            model = self._data.model(joined.panel, request.shared, self._pcs(request.components))
            values = model.answer(name, step)
        words = steps.scale(name, request).encode(values).ravel()
        del values
        if name == steps.SCAN:
            votes = joined.share.votes
            words = np.concatenate([words, votes[step.slots(votes.size)]])
        return joined.holder.contribution(joined.share, words, terms)

    def _pcs(self, components: Components | None) -> Floats:
        if (components is None) != (self._task.pcs == 0):
            raise Rejected("malformed")
        if components is None:
            return np.empty((self._cohort.size, 0))

        def project() -> dict[str, Floats]:
            panel = self._join(components.census_id).panel
            scores = ancestry.scores(panel, components.loadings, self._task.pcs)
            people = self._data.genotypes.people.filter(self._cohort.chosen).select(IID="id")
            names = [f"PC{number + 1}" for number in range(self._task.pcs)]
            table = people.hstack(pl.DataFrame(scores, names, orient="row"))
            table.write_csv(self._context.folder / "pcs.tsv", separator="\t")
            return {"scores": scores}

        return self._data.cached("pcs", components.encode(), project)["scores"]

    def _answer_meta(self, name: str, wrapped: Wrapped) -> Contribution | Statement:
        if self._meta is None or self._meta[0] != wrapped.components:
            pcs = self._pcs(wrapped.components)
            self._listed = self._joined = None

            def load() -> Loaded:
                return self._data.local_results(self._usable(False), pcs), Floors(), {}

            site = MetaSite(self._context, self._task, name_key(self._task.trait), load)
            self._meta = wrapped.components, site
        answer = self._meta[1].answer(name, bytes(wrapped.inner))
        if isinstance(answer, Statement):
            return Statement(Wrapped(memoryview(answer.body), remarks=self._remarks()).encode())
        terms = blake3(Wrapped(memoryview(b""), wrapped.components).encode()).digest()
        self._spend(META, terms, 2)
        return replace(answer, context=blake3(answer.context + terms).digest())

    def _ration(self, name: str, terms: bytes, share: Share, step: steps.Step) -> None:
        """Enough different sums over the same people could be solved for their genotypes."""
        rounds = ancestry.ROUNDS if name == steps.ANCESTRY else steps.MAX_ROUNDS[name]
        if name in (steps.SCAN, steps.REFIT, steps.FIRTH):
            rank = len(self._cohort.shareable) + self._task.pcs
            if step.rank > rank or step.size > steps.batch(name, step.rank):
                raise Rejected("malformed")
            rounds *= math.ceil(share.tally.size / steps.batch(name, rank))
        # A study that re-forms starts afresh. One that resumes on other hardware may round its
        # last question differently.
        self._spend(" ".join([name, *sorted(share.tally.holders)]), terms, rounds + 1)

    def _spend(self, kind: str, terms: bytes, limit: int) -> None:
        prefix = f"{self._data.fingerprint.hex()} {blake3(kind.encode()).hexdigest(16)}"
        earlier = [line for line in self._answered() if line.startswith(prefix)]
        if (line := f"{prefix} {terms.hex()}") not in earlier:
            if len(earlier) >= limit:
                raise Rejected("too_many_questions")
            with (self._context.folder / f"answered-{FORMAT}.txt").open("a") as file:
                file.write(f"\n{line}")
                file.flush()
                os.fsync(file.fileno())

    def _answered(self) -> list[str]:
        path = self._context.folder / f"answered-{FORMAT}.txt"
        lines = path.read_text().split("\n")[1:] if path.exists() else []
        if any(line[:64] != self._data.fingerprint.hex() for line in lines if len(line) > 64):
            raise FedqError(
                f"The data in {self._context.data} has changed in the middle of this study.",
                "Put it back as it was, or start the job afresh.",
            )
        return lines


def participant(context: SiteContext) -> GwasSite:
    if not isinstance(context.job.task, GwasTask):
        raise BrokenInvariantError("not a gwas job")
    return GwasSite(context, context.job.task)
