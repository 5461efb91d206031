"""What a task gives the protocol, and what it gets back. Tasks never see masks or messages.

At the aggregator a task is a *study*: a generator that yields questions, is sent each one's
outcome, and returns either the `Start` of training or its `Findings`. After a restart the
stored outcomes are sent again, so a study must be a pure function of them.

At a site a task is a `Participant`. The aggregator may lie, so a participant checks every
question and alone decides what may leave in the clear. Its methods run off the event loop,
one at a time, and after a restart a new participant may be asked any question first.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedq.errors import Rejected

if TYPE_CHECKING:
    from fedq.job import Job

T = TypeVar("T")
Weights = dict[str, NDArray[Any]]

MAX_DESCRIPTION_BYTES = 64 << 10
MAX_TRANSFER_BYTES = 8 << 30

# The protocol's reasons for declining an exact sum that could be subtracted from an earlier one.
RELEASED_ELSEWHERE = "already_released_to_other_sites"
RELEASES_FORGOTTEN = "restored_backup_may_have_released_to_other_sites"
RELEASE_AGAIN = (
    "If that is acceptable, run the job again, and have the operators there approve "
    "it with `fedq site approve --release-again`."
)


def decode(raw: bytes | memoryview | msgspec.Raw, kind: type[T]) -> T:
    """MessagePack from a peer."""
    try:
        return msgspec.msgpack.decode(raw, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        raise Rejected("malformed") from None


class Trainer(Protocol):
    """Your own model. Each site builds one, once, from the path of its data."""

    samples: int

    def initial(self) -> Weights: ...

    def fit(self, weights: Weights) -> Weights: ...


class Charge(msgspec.Struct, frozen=True):
    """`steps` Gaussian releases, each on a Poisson sample of the records at `rate`.

    `noise` is the standard deviation as a multiple of the most that one record can change.
    """

    rate: Annotated[float, msgspec.Meta(gt=0, le=1)]
    noise: Annotated[float, msgspec.Meta(gt=0, le=1e9)]
    steps: Annotated[int, msgspec.Meta(ge=1, le=10**12)] = 1


class Profile(msgspec.Struct, frozen=True):
    """What a site tells the aggregator when it joins a job."""

    samples: Annotated[int, msgspec.Meta(ge=1, le=10**12)]
    description: Annotated[bytes, msgspec.Meta(max_length=MAX_DESCRIPTION_BYTES)] = b""


# The site's side


@dataclass(frozen=True)
class Contribution:
    """An answer that leaves only under masks. Sums wrap modulo 2^64, so leave room."""

    values: NDArray[np.int64] = field(repr=False)
    # Must be the same at every member, such as a hash of the lists that it counted from.
    context: bytes = b""
    # If given, the sum must be over exactly these sites.
    members: frozenset[str] | None = None
    # Noised values are charged. Exact ones go to one set of sites only, ever.
    charge: Charge | None = None
    # Stored for good, for `recall`, as the sum is released. The release is refused if any
    # other notes were stored since this answer was begun.
    notes: Mapping[str, bytes] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Statement:
    """An answer that the aggregator may read, such as a list of variants."""

    body: bytes = field(repr=False)


class Learner(Protocol):
    # What one `fit` costs; None without differential privacy.
    charge: Charge | None
    # Stored for `recall` in later jobs.
    notes: Mapping[str, bytes]

    def fit(self, weights: Weights) -> Weights:
        """Train from `weights`, which are the learner's to keep or change."""

    def finish(self, weights: Weights) -> None:
        """Take the job's final model. Nothing that follows from this leaves the site."""


class Participant(Protocol):
    profile: Profile
    # All that the job may charge, within the job's ε. The site refuses anything beyond it.
    plan: tuple[Charge, ...]

    def answer(self, name: str, payload: bytes) -> Contribution | Statement:
        """Raise `Rejected` to decline this question, or `FedqError` to leave the job."""

    def learner(self, preparation: bytes) -> Learner: ...


class Notary(Protocol):
    """Signatures between sites, valid in this job only."""

    def sign(self, body: bytes) -> bytes: ...

    def verify(self, site: str, body: bytes, signature: bytes) -> None:
        """Raise `Rejected` unless `site` is on the pinned roster and signed `body`."""


@dataclass(frozen=True)
class SiteContext:
    name: str
    job: "Job"
    data: Path
    # For this job's files that stay at the site: caches, dropped rows, a personalised model.
    folder: Path
    # The only source of randomness: secure when live, seeded in the simulator.
    entropy: Callable[[int], bytes]
    notary: Notary
    # A note stored by this or an earlier job on the same data set.
    recall: Callable[[str], bytes | None]
    # Builds a `custom` job's trainer from `data`; set by the site's operator.
    trainer: Callable[[Path], Trainer] | None = None
    # The columns that the site's policy offers; None for all. A job gets no others.
    columns: frozenset[str] | None = None
    # The operator has allowed exact values to go to other sites than in earlier jobs.
    release_again: bool = False


# The aggregator's side


@dataclass(frozen=True)
class Question:
    name: str
    payload: bytes = field(default=b"", repr=False)
    # Whom to ask; None for every site in the job, late joiners too.
    sites: tuple[str, ...] | None = None
    # Go on with this many, once the others have had `timing.wait_s`. None waits for all that
    # are asked, until `timing.expire_s`. A sum always takes at least `groups.min_size`.
    enough: int | None = None
    # Whether the answers are contributions to a sum, or statements.
    summed: bool = True


@dataclass(frozen=True)
class Sum:
    sites: tuple[str, ...]
    values: NDArray[np.int64] = field(repr=False)  # Read-only.


@dataclass(frozen=True)
class Statements:
    by_site: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class Unanswered:
    """These sites left, declined or never came. The study may ask again without them."""

    # Why, by site: "absent", "left", or the reason that the site gave.
    missing: Mapping[str, str]
    # Some sites had released their share, so they will give these values to no other set.
    released: bool = False


Outcome = Sum | Statements | Unanswered


@dataclass(frozen=True)
class Judgement:
    """What an evaluation found."""

    metrics: Mapping[str, float]
    stop: bool = False


# Given a model and all earlier metrics, finds the model's; None if the sites could not say.
Evaluator = Callable[
    [Weights, list[Mapping[str, float]]], Generator[Question, Outcome, Judgement | None]
]


@dataclass(frozen=True)
class Start:
    weights: Weights = field(repr=False)
    # Given to each site's `Participant.learner`, late joiners too.
    preparation: bytes = b""
    # Tensors that are averaged as values, not stepped. Integer tensors always are.
    statistics: frozenset[str] = frozenset()
    # Stored in model.safetensors.
    metadata: Mapping[str, str] = field(default_factory=dict)
    # Runs beside training every `evaluation.every` passes, and on the final model.
    evaluator: Evaluator | None = None


@dataclass(frozen=True)
class Findings:
    # Writes the results into a folder, and returns what to add to summary.json.
    write: Callable[[Path], dict[str, Any]]


Study = Generator[Question, Outcome, Start | Findings]


@dataclass(frozen=True)
class StudyContext:
    job: "Job"
    # The sites that had joined when the study began.
    profiles: Mapping[str, Profile]
    # The bytes of an earlier model.safetensors to start from.
    earlier_model: bytes | None = field(default=None, repr=False)
