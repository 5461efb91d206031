"""A site's table under a job: its features, whose rows they are, and which are held out."""

import json
import re
from functools import cached_property

import numpy as np
import structlog
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.job import Job, table_task
from fedq.names import name_key
from fedq.tasks.holdout import held_out
from fedq.tasks.levels import OTHER, are_levels, is_serial, level_key
from fedq.tasks.network import Examples, Floats, row_shares
from fedq.tasks.panel import GENOTYPES
from fedq.tasks.schema import Column, Schema, column_difference
from fedq.tasks.settings import MAX_FEATURES, MAX_LEVELS
from fedq.tasks.sources import Source

log = structlog.get_logger()

_PERSON = "patient|pat|pt|subject|subj|participant|person|sample|record|case|study|nhs|hospital"
_ID_NAME = re.compile(
    rf"(.*[\W_])?(id|ids|identifier|uuid|guid|mrn|ssn)|id[\W_].*|#?[fipes]id|u?subjid"
    rf"|({_PERSON}|row)[\W_]*(id|nr|nbr|no|num|number|name|key)\.?|patient|subject|participant"
    r"|((first|last|full|sur|family|given)[\W_]*)?name|pseudonym|unnamed: \d+"
)
_GROUP_NAME = re.compile("name|^#?fid|family|site|cent(re|er)|hospital|study|batch")
_ALL_BUT_A_FEW = 0.9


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
        self._check_features()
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
        for column in schema.features:
            self._check_coding(column)
        examples, usable = schema.examples(self.source, lenient=self._job.private)
        self._check_labels(schema, examples, usable)
        examples = Examples(examples.inputs, examples.targets, self.patients)
        columns = self.target, *sorted(self._columns)
        held = held_out(self._job.evaluation.holdout, self.source, self._task.id, columns)
        train = usable & ~held
        return examples if train.all() else examples[train], examples[usable & held]

    def holds_amounts(self, name: str) -> bool:
        cells = self.table.cells(name)
        return not cells.is_text.any() and not np.isnan(cells.numbers).all()

    def check_schema(self, schema: Schema) -> None:
        """The aggregator's schema may read the job's columns, and no others."""
        if odd := column_difference(self.features, schema.feature_names):
            raise FedqError(
                f"Compared with the job's model, {self.table.path} {odd}.",
                "Give every site the same columns, or name the shared ones in task.features.",
            )
        most = 2 if schema.link == "logistic" else MAX_LEVELS
        labels_fit = schema.link == "identity" or 2 <= schema.target.width <= most
        # Under labels of the aggregator's choosing, a failure would tell which ones are here.
        if not (schema.describes(self._task) and schema.has_labels_of(self._task) and labels_fit):
            raise FedqError("The aggregator sent another model than the job describes.")
        schema.check_size()

    def holds_levels(self, name: str) -> bool:
        """As opposed to IDs, dates, free text or measurements."""
        return are_levels(self.table, name, vouched=name in {self.target, *self._categories})

    def _check_coding(self, column: Column) -> None:
        """Under DP, a site that stopped for want of a level would tell that no patient has it."""
        table = self.table
        if column.levels is not None:
            try:
                column.check_coding(table)
            except FedqError:
                if not (self._job.private or column.noised):
                    raise
                log.warning("a column has none of the model's levels", column=column.name)
        elif self._job.private and (words := int(table.cells(column.name).is_text.sum())):
            if words > _ALL_BUT_A_FEW * table.rows and not column.unscaled:
                table.numbers(column.name)  # It raises, and names the first cell.
            log.warning("text in an amount counts as missing", column=column.name, rows=words)

    def _check_labels(self, schema: Schema, examples: Examples, usable: NDArray[np.bool_]) -> None:
        strange = self._labelled & ~usable
        # Under DP no one row may stop the site, unless it breaks the job's own list.
        if strange.any() and (self._task.stated_labels or not self._job.private):
            raise FedqError(
                f"{self.table.where(self._task.target, strange)}: the model has no such label. "
                "It has those in task.labels, or else those of the sites that began the job.",
                "Correct the cell, or list every class in task.labels.",
            )
        other = examples.targets[:, len(schema.labels) :] if schema.labels else np.zeros(0)
        for event, rows in (
            ("rows with no target are left out", ~self._labelled),
            ("rows with a label that the model lacks are left out", strange),
            (f"rows with rare labels train the class {OTHER}; task.labels can name them", other),
        ):
            if rows.any():
                log.warning(event, rows=int(rows.sum()), table=str(self.table.path))

    def _check_offered(self, *names: str) -> None:
        for name in names:
            if self._offered is not None and name_key(name) not in self._offered:
                raise FedqError(
                    f"This site's policy does not offer the column `{name}`.",
                    "Leave it out of the job, or add it to the site's columns.",
                )

    def _check_target(self) -> NDArray[np.bool_]:
        if self._task.classifies:
            if not self.holds_levels(self.target):
                raise FedqError(
                    f"{self.table.path}: column `{self.target}` has too many different values, "
                    "or too long ones, to be a class.",
                    'For an amount, use kind = "linear", or "mlp" with regression = true.',
                )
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
                table = str(self.table.path)
                log.warning("ID columns are not used as features", columns=identifiers, table=table)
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
        if self._job.private or self._job.evaluation.holdout:
            self._check_one_row_each([name for name in identifiers if name not in features])
        return tuple(features)

    def _check_one_row_each(self, identifiers: list[str]) -> None:
        """A patient with several rows would be less private, or both trained and tested on."""
        for name in identifiers:
            texts, codes = self.table.distinct(name)
            units = np.arange(len(codes)) if self.patients is None else self.patients
            pairs = np.unique((units * len(texts) + codes)[codes >= 0])
            if len(pairs) > len(texts) and not _GROUP_NAME.search(name):
                raise FedqError(
                    f"{self.table.path}: IDs repeat in column `{name}`, but the job treats each "
                    f"{'`' + self._task.id + '`' if self._task.id else 'row'} on its own.",
                    f'Under [task], set id = "{name}" if it names the patient; otherwise '
                    f'ignore = ["{name}"].',
                )

    def _check_features(self) -> None:
        """All the unfit columns are named at once, so that one edit of the job will do."""
        task = self._task
        if not (unfit := [name for name in self._columns if not self._is_fit(name)]):
            return
        ignore = json.dumps([*task.ignore, *unfit], ensure_ascii=False)
        remedy = "drop them from `features`" if task.features else f"set ignore = {ignore}"
        raise FedqError(
            f"{self.table.path}: these columns look like IDs, dates or free text: "
            f"`{'`, `'.join(unfit)}`.",
            f"Under [task], {remedy}. A column that names the patient belongs in `id`, a count "
            f"in `features`, and up to {MAX_LEVELS} short codes in `categories`.",
        )

    def _is_fit(self, name: str) -> bool:
        if name in self._categories:
            return self.holds_levels(name)
        cells = self.table.cells(name)
        if not cells.is_text.any():
            chosen = self._task.features is not None or len(self.features) == 1
            return chosen or not is_serial(cells.numbers)
        if self.table.count_figures(name) > cells.is_text.sum():
            raise FedqError(
                f"{self.table.where(name, cells.is_text)}: text in a column of numbers.",
                "Correct the cell or leave it empty. If the column holds codes, "
                "list it in task.categories.",
            )
        return self.holds_levels(name)

    def _check_plink_missing(self, name: str) -> None:
        numbers = self.table.cells(name).numbers
        if (coded := numbers == -9).any() and not (numbers == -8).any():
            raise FedqError(
                f"{self.table.where(name, coded)}: this looks like PLINK's code for missing.",
                "Write NA instead, or leave the cell empty.",
            )
