"""How a table becomes a model's inputs. The schema is stored with the model."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from fedq.contract import Weights
from fedq.errors import FedqError
from fedq.names import name_key
from fedq.settings import NonNegative
from fedq.tasks.levels import OTHER, SPARE_BUCKETS, bucket, level_key, spelling
from fedq.tasks.network import Examples, Floats, Link, tensor_shapes
from fedq.tasks.panel import GENOTYPES, Panel
from fedq.tasks.settings import MAX_FEATURES, MAX_LEVELS, Hidden, TableTask
from fedq.tasks.sources import Source

if TYPE_CHECKING:
    from fedq.tables import Table

FORMAT = 1
METADATA_KEY = "fedq.schema"
MAX_PARAMETERS = 50_000_000
# Noised scaling is rough, so inputs are held within this many deviations of the centre.
NOISED_REACH = 4.0
_REACH = 1e9


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """An amount becomes (x − center) / scale, and a category one input for each level.

    Missing cells and unknown levels become 0.
    """

    name: str
    center: Annotated[float, Meta(ge=-1e305, le=1e305)] = 0.0
    scale: Annotated[float, Meta(gt=0, le=1e305)] = 1.0
    levels: Annotated[tuple[str, ...], Meta(max_length=MAX_LEVELS)] | None = None
    # From noised sums. A feature's levels are then hash buckets, and their names stay unknown.
    noised: bool = False

    @property
    def width(self) -> int:
        return 1 if self.levels is None else len(self.levels)

    @property
    def unscaled(self) -> bool:
        return (self.center, self.scale) == (0, 1)

    def encode(self, table: "Table", out: Floats, lenient: bool = False) -> None:
        """Fill `out`, which starts as zeros. If `lenient`, text in an amount counts as missing."""
        if self.levels is None:
            numbers = table.cells(self.name).numbers if lenient else self._numbers(table)
            out[:, 0] = self.standardise(numbers, NOISED_REACH if self.noised else _REACH)
            return
        found, _ = self._find_levels(table)
        out[found >= 0, found[found >= 0]] = 1

    def count_unknown(self, table: "Table") -> int:
        """The rows that have a level, but none of these."""
        if self.levels is None:
            return 0
        found, filled = self._find_levels(table)
        return int((filled & (found < 0)).sum())

    def check_coding(self, table: "Table") -> None:
        """Refuses a category that is coded in another way, and so would count as missing."""
        if self.levels is None or len(self.levels) <= SPARE_BUCKETS * self.noised:
            return
        keys = set(self._keys(table.distinct(self.name)[0]))
        if len(keys) > 1 and keys.isdisjoint(map(level_key, self.levels)):
            shown = "" if self.noised else f": {', '.join(self.levels[:10])}"
            raise FedqError(
                f"{table.path}: column `{self.name}` has none of the model's levels.",
                f"Empty it, or code it as the sites that trained the model do{shown}.",
            )

    def standardise(self, numbers: Floats, reach: float = _REACH) -> Floats:
        with np.errstate(over="ignore"):
            scaled = np.clip((numbers - self.center) / self.scale, -reach, reach)
        return np.where(np.isnan(scaled), 0.0, scaled)

    def _find_levels(self, table: "Table") -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Each row's level or -1, and whether its cell is filled."""
        texts, codes = table.distinct(self.name)
        found = _look_up(self._keys(texts), [level_key(level) for level in self.levels or ()])
        return found[codes], codes >= 0

    def _keys(self, texts: list[str]) -> list[str]:
        return [f"#{bucket(text)}" if self.noised else level_key(text) for text in texts]

    def _numbers(self, table: "Table") -> Floats:
        cells = table.cells(self.name)
        worded = self.noised and cells.is_text.any()
        if worded and (self.unscaled or np.isin(cells.numbers, (0, 1)).any()):
            # Noise can hide a column's words, such as the rare `unknown` among yes and no.
            texts, _ = table.distinct(self.name)
            if not any(text.lstrip("+-<>=.")[:1].isdigit() for text in texts):
                return cells.numbers
        return table.numbers(self.name)


def _look_up(keys: list[str], known: list[str]) -> NDArray[np.int64]:
    """Each key's place, or -1. One more -1 follows, for the code of a missing cell."""
    places = {key: place for place, key in enumerate(known)}
    return np.array([*(places.get(key, -1) for key in keys), -1])


class Schema(msgspec.Struct, frozen=True):
    kind: str
    # Its levels are the labels; a logistic model's second is the positive one.
    target: Column
    features: Annotated[tuple[Column, ...], Meta(max_length=MAX_FEATURES)]
    hidden: Hidden = ()
    # Their inputs follow the features'.
    variants: Panel | None = None
    # The L2 penalty of a job that sets none.
    l2: NonNegative = 0.0
    format: int = FORMAT

    @property
    def link(self) -> Link:
        if self.target.levels is None:
            return "identity"
        return "logistic" if self.kind == "logistic" else "softmax"

    @property
    def sizes(self) -> tuple[int, ...]:
        outputs = self.target.width if self.link == "softmax" else 1
        inputs = sum(column.width for column in self.features) + self.variant_count
        return (inputs, *self.hidden, outputs)

    @property
    def labels(self) -> tuple[str, ...]:
        """Those that name a class of their own. `OTHER` follows them, if the model has it."""
        levels = self.target.levels or ()
        return levels[:-1] if self.target.noised and levels[-1:] == (OTHER,) else levels

    @property
    def variant_count(self) -> int:
        return len(self.variants.keys) if self.variants else 0

    @property
    def feature_names(self) -> list[str]:
        return [column.name for column in self.features] + [GENOTYPES] * bool(self.variants)

    @property
    def squared_length(self) -> float:
        """Of a typical row of inputs, with the bias's 1."""
        divisor = self.variants.divisor if self.variants else 1
        return 1 + len(self.features) + self.variant_count / divisor**2

    def place(self, name: str) -> int:
        """Of a feature's first input."""
        return sum(column.width for column in self.features[: self.feature_names.index(name)])

    def metadata(self) -> dict[str, str]:
        return {METADATA_KEY: msgspec.json.encode(self).decode()}

    def describes(self, task: TableTask) -> bool:
        """Whether this is the task's kind of model, of the task's target."""
        have = (self.kind, self.target.name, self.hidden, self.link != "identity")
        kind = task.__struct_config__.tag
        return have == (kind, name_key(task.target), task.hidden_layers, task.classifies)

    def has_labels_of(self, task: TableTask) -> bool:
        return tuple(map(spelling, task.stated_labels)) in ((), self.target.levels)

    def check_size(self) -> None:
        count = sum(math.prod(shape) for shape in tensor_shapes(self.sizes).values())
        if count > MAX_PARAMETERS:
            raise FedqError(
                f"The model would have {count:,} weights; the limit is {MAX_PARAMETERS:,}.",
                "Use fewer features or smaller hidden layers.",
            )

    def fits(self, weights: Weights) -> bool:
        return {name: tensor.shape for name, tensor in weights.items()} == tensor_shapes(self.sizes)

    def inputs(self, source: Source, lenient: bool = False) -> Floats:
        table = source.table
        # Variants are written in blocks, and features a column at a time.
        inputs = np.zeros((table.rows, self.sizes[0]), np.float32, "C" if self.variants else "F")
        start = 0
        for column in self.features:
            column.encode(table, inputs[:, start : start + column.width], lenient)
            start += column.width
        if self.variants:
            source.cohort.encode(self.variants, inputs[:, start:])
        return np.ascontiguousarray(inputs)

    def examples(self, source: Source, lenient: bool = False) -> tuple[Examples, NDArray[np.bool_]]:
        """Every row, and which of them have a target that the model knows."""
        table, target, inputs = source.table, self.target, self.inputs(source, lenient)
        if target.levels is None:
            numbers = table.numbers(target.name)
            targets = target.standardise(numbers)[:, None]
            return Examples(inputs, targets.astype(np.float32)), ~np.isnan(numbers)
        binary = self.link == "logistic"
        texts, codes = table.distinct(target.name)
        keys, known = ([level_key(t, binary) for t in side] for side in (texts, target.levels))
        found = _look_up(keys, known)[codes]
        if binary and (strange := (found < 0) & (codes >= 0)).any():
            raise FedqError(
                f"{table.where(target.name, strange)}: the label is neither "
                f"{' nor '.join(target.levels)}.",
                "Use the same two labels at every site, and state them as task.labels.",
            )
        if self.labels != target.levels:
            found[(found < 0) & (codes >= 0)] = len(self.labels)
        one_hot = found[:, None] == np.arange(int(binary), target.width)
        return Examples(inputs, one_hot.astype(np.float32)), found >= 0


def column_difference(have: Iterable[str], usual: Iterable[str]) -> str:
    """Such as "lacks `age` and also has `years`"; empty if they are the same columns."""
    ours, theirs = set(have), set(usual)
    parts = {"lacks": sorted(theirs - ours), "also has": sorted(ours - theirs)}
    return " and ".join(
        f"{verb} {', '.join(f'`{name}`' for name in names[:10])}{', ...' * (len(names) > 10)}"
        for verb, names in parts.items()
        if names
    )


class _Versioned(msgspec.Struct):
    format: int


def read_schema(metadata: Mapping[str, str], source: str = "The model") -> Schema:
    if METADATA_KEY not in metadata:
        raise FedqError(
            f"{source} is not a built-in model, so fedq cannot apply it to a table.",
            "Load its weights into your own model: fedq.load(DIR).weights.",
        )
    try:
        check_format(msgspec.json.decode(metadata[METADATA_KEY], type=_Versioned).format, source)
        return msgspec.json.decode(metadata[METADATA_KEY], type=Schema)
    except msgspec.DecodeError:
        raise FedqError(f"{source} has damaged metadata.", "Copy the file again.") from None


def check_format(version: int, source: str) -> None:
    if version > FORMAT:
        raise FedqError(f"{source} was written by a newer fedq.", "Upgrade fedq.")
