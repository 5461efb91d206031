"""What a study asks of the sites, and the shape of each sum.

Each site has an intercept and its own terms, which it projects out, so no total of one site
leaves it. A site that does not hold a variant counts as having no calls for it. So covariates
are always summed over all sites, and no two sums over different sites can be subtracted.
"""

import math
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, field

from fedq.errors import Rejected
from fedq.gwas.fixed_point import MAX_WORDS, Scale
from fedq.gwas.variants import Floats, Rows
from fedq.gwas.wire import Message, array
from fedq.job import MAX_SUM_SITES

# In the order that they are asked. A linear model needs only `START` and `SCAN`.
ANCESTRY, START, NULL, SCAN, REFIT, FIRTH = "ancestry", "start", "null", "scan", "refit", "firth"
# Under "meta", the questions of the meta-analysis itself start with this.
META = "meta-"
MAX_ROUNDS = {START: 1, NULL: 15, SCAN: 1, REFIT: 6, FIRTH: 1}
# The most numbers in one sum. More variants take more questions, and no more memory.
MAX_VALUES = 1 << 23
# The log odds ratios at which Firth's likelihood is taken, toward the variant's effect.
FIRTH_GRID = np.arange(-8, 37) / 4

# The columns of a scan. The sums with the whitened covariates follow them.
SCORE, INFORMATION, COPIES, CALLED, SCAN_COLUMNS = range(5)

# The most that a person adds to a sum of a refit. Only a fit that diverges comes near it.
MOST_PER_PERSON = 256

_ANY_UNITS = Scale(top=340, words=MAX_WORDS)
Size = Annotated[int, Meta(ge=0, le=10**9)]


class Matrix(Message, frozen=True):
    shape: tuple[Size, Size] = (0, 0)
    raw: bytes = b""

    @classmethod
    def of(cls, values: Floats) -> "Matrix":
        rows, columns = values.shape
        return cls((rows, columns), values.astype("<f8").tobytes())

    def read(self, rows: int, columns: int) -> Floats:
        values = array(self.raw, "<f8", rows * columns).reshape(rows, columns)
        if self.shape != values.shape or not (np.abs(values) < 1e100).all():
            raise Rejected("malformed")
        return values


class Step(Message, frozen=True):
    """One sum of the analysis."""

    # The null model's shared coefficients, and what makes its covariates orthonormal.
    coefficients: Matrix = Matrix()
    whitening: Matrix = Matrix()
    # Linear: the standard deviation of the residuals.
    unit: Annotated[float, Meta(ge=1e-100, le=1e100)] = 1.0
    # The variants: a scan takes a range of slots, and the others a list.
    span: tuple[Size, Size] = (0, 0)
    listed: bytes = b""
    # A row for each listed variant: where to take its likelihood, or its ancestry loadings.
    points: Matrix = Matrix()

    @property
    def rank(self) -> int:
        return self.whitening.shape[1]

    @property
    def size(self) -> int:
        return len(self.listed) // 4 or max(self.span[1] - self.span[0], 0)

    def slots(self, bound: int) -> Rows:
        slots = array(self.listed, "<u4").astype(np.intp)
        if not self.listed and self.span[1] <= bound:
            slots = np.arange(*self.span)
        if not slots.size or slots[-1] >= bound or (slots[1:] <= slots[:-1]).any():
            raise Rejected("malformed")
        return slots

    def at(self, slots: Rows, points: Floats) -> "Step":
        listed = slots.astype("<u4").tobytes()
        return msgspec.structs.replace(self, listed=listed, points=Matrix.of(points))


class Components(Message, frozen=True):
    """Joint ancestry components, as loadings on some slots of a census."""

    census_id: bytes
    loadings: Step


class Request(Message, frozen=True):
    # The census, or its ID once the sites have it.
    census: bytes
    # Each member checks its own count, and all must have been sent the same request.
    people: Annotated[dict[str, Size], Meta(max_length=MAX_SUM_SITES)]
    step: Step
    shared: tuple[str, ...] = ()
    components: Components | None = None


class Remarks(Message, frozen=True):
    """What a site says of itself in the clear, beside its list of variants."""

    people: Annotated[int, Meta(ge=1, le=10**9)]
    shareable: tuple[str, ...]
    site_covariates: tuple[str, ...]
    coding: tuple[str, str] | None
    dropped: dict[str, int] = field(default_factory=dict)


class Wrapped(Message, frozen=True):
    """A meta-analysis's own question or list, with what genotypes add to it."""

    inner: memoryview
    components: Components | None = None
    remarks: Remarks | None = None


def width(name: str, rank: int) -> int:
    """The numbers for each variant, beside `rank` covariates."""
    refit = 1 + (rank + 1) + (rank + 1) * (rank + 2) // 2
    return {SCAN: SCAN_COLUMNS + rank, REFIT: refit, FIRTH: 2 * FIRTH_GRID.size}[name]


def batch(name: str, rank: int) -> int:
    """The most variants in one question."""
    return MAX_VALUES // (width(name, rank) + 1)


def scale(name: str, request: Request) -> Scale:
    """Sums over variants are free of units, and so bounded by the number of people."""
    if name in (START, NULL):
        return _ANY_UNITS
    each = {ANCESTRY: 4 * math.sqrt(request.step.size), SCAN: 4}.get(name, MOST_PER_PERSON)
    return Scale(math.ceil(math.log2(each * sum(request.people.values()))), 1, len(request.people))
