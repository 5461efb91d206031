"""A site's table under a job: its features, whose rows they are, and which are held out."""

import re
import zlib
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import structlog
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.job import Job
from fedq.tables import name_key
from fedq.tasks.levels import MAX_LEVEL_BYTES, count_figures, level_key
from fedq.tasks.network import Examples, Floats, row_shares
from fedq.tasks.panel import GENOTYPES
from fedq.tasks.schema import Schema
from fedq.tasks.settings import MAX_FEATURES, MAX_LEVELS, ClassTask, MlpTask, TableTask
from fedq.tasks.sources import Source

log = structlog.get_logger()

_PERSON = "patient|pat|pt|subject|subj|participant|person|sample|record|case|study|nhs|hospital"
_ID_NAME = re.compile(
    rf"(.*[\W_])?(id|ids|identifier|uuid|guid|mrn|ssn)|id[\W_].*|#?[fipes]id|u?subjid"
    rf"|({_PERSON}|row)[\W_]*(id|nr|nbr|no|num|number|name|key)\.?|patient|subject|participant"
    r"|((first|last|full|sur|family|given)[\W_]*)?name|unnamed: \d+"
)
_GROUP_NAME = re.compile("name|^#?fid|family|site|cent(re|er)|hospital|study|batch")
_ENOUGH_TO_JUDGE = 20  # Rows.


def table_task(job: Job) -> TableTask:
    if not isinstance(job.task, TableTask):
        raise FedqError(f"A {job.kind} job does not train a built-in model.")
    return job.task


def classifies(task: TableTask) -> bool:
    return isinstance(task, ClassTask) and not (isinstance(task, MlpTask) and task.regression)


def hidden_layers(task: TableTask) -> tuple[int, ...]:
    return task.hidden if isinstance(task, MlpTask) else ()


def describes(task: TableTask, schema: Schema) -> bool:
    """Whether the schema has the task's kind of model and its target."""
    have = (schema.kind, schema.target.name, schema.hidden, schema.link != "identity")
    kind = task.__struct_config__.tag
    return have == (kind, name_key(task.target), hidden_layers(task), classifies(task))


def difference(have: Iterable[str], usual: Iterable[str]) -> str:
    """Such as "lacks `age` and also has `years`"; empty if they are the same columns."""
    ours, theirs = set(have), set(usual)
    parts = {"lacks": sorted(theirs - ours), "also has": sorted(ours - theirs)}
    return " and ".join(
        f"{verb} {', '.join(f'`{name}`' for name in names[:10])}{', ...' * (len(names) > 10)}"
        for verb, names in parts.items()
        if names
    )


class Records:
    def __init__(self, job: Job, source: Source, offered: frozenset[str] | None = None) -> None:
        self._job = job
        self._task = task = table_task(job)
        self.source, self.table = source, source.table
        self.target = name_key(task.target)
        self._offered = None if offered is None else {name_key(name) for name in offered}
        self._categories = {name_key(name) for name in task.categories}
        self._check_offered(task.target, task.id or task.target, *(task.features or ()))
        self._labelled = labelled = self._check_target()
        self.patients = self._find_patients()
        self._columns = self._choose_columns()
        self.features = self._columns + (GENOTYPES,) * bool(source.genotypes)
        if not self.features or len(self._columns) > MAX_FEATURES:
            raise FedqError(
                f"{self.table.path} has {len(self._columns):,} feature columns.",
                f"A job takes 1 to {MAX_FEATURES:,}; task.features chooses them.",
            )
        for name in self._columns:
            self._check_feature(name)
        for name in (self.target, *self._columns) if source.genotypes else ():
            self._check_plink_missing(name)
        units = int(labelled.sum())
        if job.private and self.patients is not None:
            units = len(np.unique(self.patients[labelled]))
        # Not the count that the split happens to leave, which depends on the rows' contents.
        self.samples = max(1, round(units * (1 - job.evaluation.holdout)))

    @cached_property
    def shares(self) -> Floats:
        return row_shares(self.patients, self.table.rows)

    def split(self, schema: Schema) -> tuple[Examples, Examples]:
        """The rows to train on, and those held out."""
        examples, usable = schema.examples(self.source)
        # Under DP a class that is too rare to be found through the noise is left out instead.
        certain = not self._job.private or getattr(self._task, "labels", None)
        if certain and (strange := self._labelled & ~usable).any():
            raise FedqError(
                f"{self.table.where(self._task.target, strange)}: the model has no such label. "
                "It has those in task.labels, or else those of the sites that began the job.",
                "Correct the cell, or list every class in task.labels.",
            )
        if not usable.all():
            log.warning("rows without a known target are left out", rows=int((~usable).sum()))
        examples = Examples(examples.inputs, examples.targets, self.patients)
        held = self._held_out()
        train = usable & ~held
        return examples if train.all() else examples[train], examples[usable & held]

    def holds_amounts(self, name: str) -> bool:
        cells = self.table.cells(name)
        return not cells.is_text.any() and not np.isnan(cells.numbers).all()

    def check_schema(self, schema: Schema) -> None:
        """The aggregator's schema may read the job's columns, and no others."""
        if odd := difference(self.features, schema.feature_names):
            raise FedqError(
                f"Compared with the job's model, {self.table.path} {odd}.",
                "Give every site the same columns, or name the shared ones in task.features.",
            )
        most = 2 if schema.link == "logistic" else MAX_LEVELS
        labels_fit = schema.link == "identity" or 2 <= schema.target.width <= most
        if not (describes(self._task, schema) and labels_fit):
            raise FedqError("The aggregator sent another model than the job describes.")
        schema.check_size()

    def check_levels(self, name: str) -> None:
        """Refuse to treat IDs, dates, free text or measurements as categories."""
        texts, codes = self.table.distinct(name)
        levels = len({level_key(text) for text in texts[: 10 * MAX_LEVELS]})
        filled = int((codes >= 0).sum())
        varied = levels > MAX_LEVELS or (filled >= _ENOUGH_TO_JUDGE and levels > filled / 2)
        if not varied and all(len(text.encode()) <= MAX_LEVEL_BYTES for text in texts):
            return
        where = f"{self.table.path}: column `{name}`"
        if name == self.target:
            raise FedqError(
                f"{where} has too many different values, or too long ones, to be a class.",
                'For an amount, use kind = "linear", or "mlp" with regression = true.',
            )
        raise FedqError(
            f"{where} looks like IDs, dates or free text, not like categories.",
            f'Leave it out with ignore = ["{name}"] under [task], or recode it as numbers or as '
            f"at most {MAX_LEVELS} short levels.",
        )

    def _check_offered(self, *names: str) -> None:
        for name in names:
            if self._offered is not None and name_key(name) not in self._offered:
                raise FedqError(
                    f"This site's policy does not offer the column `{name}`.",
                    "Leave it out of the job, or add it to the site's columns.",
                )

    def _check_target(self) -> NDArray[np.bool_]:
        if classifies(self._task):
            self.check_levels(self.target)
            texts, codes = self.table.distinct(self.target)
            labelled = codes >= 0
            if self._job.kind == "logistic" and len({level_key(t, True) for t in texts}) > 2:
                raise FedqError(
                    f"{self.table.path}: column `{self.target}` has more than two labels.",
                    'Recode it, leave unknown ones empty, or use kind = "softmax".',
                )
        else:
            labelled = ~np.isnan(self.table.numbers(self.target))
        if not labelled.any():
            raise FedqError(f"{self.table.path}: column `{self.target}` has no values.")
        return labelled

    def _find_patients(self) -> NDArray[np.int64] | None:
        if self._task.id is None:
            return None
        texts, codes = self.table.distinct(self._task.id)
        if (codes < 0).any():
            raise FedqError(
                f"{self.table.where(self._task.id, codes < 0)}: the ID is missing.",
                "Fill it in, or remove the row.",
            )
        # P007 and p007 are one patient: taking them for two would double what can be learnt.
        return np.unique([level_key(text) for text in texts], return_inverse=True)[1][codes]

    def _choose_columns(self) -> tuple[str, ...]:
        task = self._task
        apart = {self.target, name_key(task.id or "")}
        ignored = {name_key(name) for name in task.ignore}
        names = sorted(name_key(name) for name in self.table.names)
        identifiers = [n for n in names if _ID_NAME.fullmatch(n) and n not in apart | ignored]
        if task.features is None:
            if identifiers and not self.source.genotypes:
                log.warning("ID columns are not used as features", columns=identifiers)
            unused = apart | ignored | set(identifiers)
            features = [n for n in names if n not in unused and n in (self._offered or names)]
        else:
            features = list(dict.fromkeys(name_key(name) for name in task.features))
            if clash := (apart | ignored).intersection(features):
                raise FedqError(
                    f"`{min(clash)}` cannot be a feature and also the target, the ID or ignored.",
                    "Take it out of task.features.",
                )
        if stray := self._categories.difference(features):
            raise FedqError(f"task.categories names `{min(stray)}`, which is not a feature.")
        if self._job.private:
            self._check_one_row_each([name for name in identifiers if name not in features])
        return tuple(features)

    def _check_one_row_each(self, identifiers: list[str]) -> None:
        """Differential privacy by the row would not cover a patient who has several."""
        for name in identifiers:
            texts, codes = self.table.distinct(name)
            units = np.arange(len(codes)) if self.patients is None else self.patients
            pairs = np.unique((units * len(texts) + codes)[codes >= 0])
            if len(pairs) > len(texts) and not _GROUP_NAME.search(name):
                raise FedqError(
                    f"{self.table.path}: IDs repeat in column `{name}`, but the job protects each "
                    f"{'`' + self._task.id + '`' if self._task.id else 'row'} on its own.",
                    f'Under [task], set id = "{name}" if it names the patient; otherwise '
                    f'ignore = ["{name}"].',
                )

    def _check_feature(self, name: str) -> None:
        if name in self._categories:
            self.check_levels(name)
            return
        cells = self.table.cells(name)
        if cells.is_text.any():
            if count_figures(self.table, name) > cells.is_text.sum():
                raise FedqError(
                    f"{self.table.where(name, cells.is_text)}: text in a column of numbers.",
                    "Correct the cell or leave it empty. If the column holds codes, "
                    "list it in task.categories.",
                )
            self.check_levels(name)
        elif self._task.features is None and len(self.features) > 1 and _is_serial(cells.numbers):
            raise FedqError(
                f"{self.table.path}: column `{name}` looks like an ID: no number comes twice.",
                f'Leave it out with ignore = ["{name}"] under [task], or list it in task.features.',
            )

    def _check_plink_missing(self, name: str) -> None:
        numbers = self.table.cells(name).numbers
        if (coded := numbers == -9).any() and not (numbers == -8).any():
            raise FedqError(
                f"{self.table.where(name, coded)}: this looks like PLINK's code for missing.",
                "Write NA instead, or leave the cell empty.",
            )

    def _held_out(self) -> NDArray[np.bool_]:
        """By a hash of the patient or the row, so that no other row, nor their order, matters."""
        if not self._job.evaluation.holdout:
            return np.zeros(self.table.rows, bool)
        hashes = np.zeros(self.table.rows, np.uint64)
        if self._task.id is not None:
            hashes = _mix(self._level_hashes(self._task.id))
        elif self.source.genotypes:
            hashes = _mix(_hash_texts(self.source.cohort.ids)[:-1])
        else:
            for name in (self.target, *sorted(self.features)):
                hashes = _mix(hashes + self._cell_hashes(name))
            # Equal rows are numbered, or they would all fall on one side.
            order = np.argsort(hashes)
            repeats = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
            hashes[order] = _mix(hashes[order] + repeats.astype(np.uint64))
        return hashes < np.uint64(self._job.evaluation.holdout * 2**64)

    def _cell_hashes(self, name: str) -> NDArray[np.uint64]:
        cells = self.table.cells(name)
        bits = (np.nan_to_num(cells.numbers, nan=np.inf) + 0.0).view(np.uint64)
        return (
            np.where(cells.is_text, self._level_hashes(name), bits) if cells.is_text.any() else bits
        )

    def _level_hashes(self, name: str) -> NDArray[np.uint64]:
        texts, codes = self.table.distinct(name)
        return _hash_texts(texts)[codes]


def _hash_texts(texts: list[str]) -> NDArray[np.uint64]:
    """One more follows, for the code of a missing cell."""
    return np.array([*(zlib.crc32(level_key(text).encode()) for text in texts), 0], np.uint64)


def _is_serial(numbers: Floats) -> bool:
    """Whole numbers, all different, and closely packed or evenly spread at one length."""
    if len(numbers) < _ENOUGH_TO_JUDGE or not (numbers == np.floor(numbers)).all():
        return False
    low, high = float(numbers.min()), float(numbers.max())
    packed = high - low < len(numbers) ** 2 / 20 or high - low < 1.2 * len(numbers)
    one_length = 1e5 <= low <= high < 1e15 and len(str(int(low))) == len(str(int(high)))
    drawn = one_length and numbers.std() > (high - low) / 4.2
    return (packed or drawn) and len(np.unique(numbers)) == len(numbers)


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))
