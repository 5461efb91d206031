"""Reading column summaries out of noised histograms. All of it is post-processing.

Each column is a generator that yields a probe and is sent the counts, or None if the budget
has no further question; it returns its summary. One question carries every column's probe.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from fedq.errors import FedqError
from fedq.tasks.levels import (
    BINARY_WORDS,
    COMMON_LEVELS,
    SPARE_BUCKETS,
    as_number,
    bucket,
    in_order,
    level_key,
)
from fedq.tasks.network import Floats
from fedq.tasks.probes import (
    EDGES,
    POWERS,
    SPELLED_BYTES,
    Buckets,
    ColumnProbe,
    Spelling,
    Survey,
    Window,
)
from fedq.tasks.schema import Column
from fedq.tasks.settings import MAX_LEVELS


@dataclass(frozen=True)
class Counts:
    values: Floats
    noise: float  # The standard deviation of each.


Inquiry = Generator[ColumnProbe, Counts | None, Column]

# Among thousands of empty bins some look full by chance, so odd magnitudes need more evidence.
_DOUBT = np.clip(0.4 * (np.abs(POWERS - 2) - 2), 0, 3)
_CLEAR = 4  # Deviations of the noise.


def feature(name: str, weight: float, numeric: bool = False, insist: bool = False) -> Inquiry:
    """`insist` on a clear magnitude for a target: with a wrong one, every prediction is wrong."""
    survey = yield Survey(name, weight)
    while insist and not (survey and _is_clear(survey)):
        if survey and (again := (yield Survey(name, weight := 3 * weight))):
            survey = _pooled(survey, again)
        elif survey and survey.values[1] > _CLEAR * survey.noise:  # Nearly all are zeros.
            break
        else:
            raise _unknown_magnitude(name)
    if survey is None:
        return Column(name, noised=True)
    texts, zeros = survey.values[:2]
    signed, evidence = survey.values[2:].reshape(2, -1), _evidence(survey)
    if not numeric and texts > max(2.5 * survey.noise, evidence.max(), zeros):
        return (yield from category(name, weight))
    if evidence.max() < 2.5 * survey.noise:
        return Column(name, noised=True)
    low, high, rows = _find_window(signed, zeros, survey.noise, int(evidence.max(0).argmax()))
    center, scale = (low + high) / 2, (high - low) / 4
    size = int(np.clip(rows / (2 * survey.noise), 7, 512))
    flag = (low, high) == (0, 1)
    while counts := (yield Window(name, weight, low, high, size)):
        step = (high - low) / (size - 1)
        mean, deviation = _locate(counts)
        center, scale = low + mean * step, deviation * step
        if flag or deviation > 0.7 or step < abs(center) * 1e-12:
            break
        low, high = center - 1.5 * step, center + 1.5 * step
    # A rare flag's own deviation would let its few ones use up the whole clipping norm.
    return Column(name, center, max(scale, 0.25 * flag, 1e-305), noised=True)


def _is_clear(survey: Counts) -> bool:
    return bool(_evidence(survey).max() >= _CLEAR * survey.noise)


def _pooled(*surveys: Counts) -> Counts:
    precisions = [each.noise**-2 for each in surveys]
    values = np.average([each.values for each in surveys], axis=0, weights=precisions)
    return Counts(values, sum(precisions) ** -0.5)


def _evidence(survey: Counts) -> Floats:
    """For each sign and magnitude."""
    return np.asarray(survey.values[2:].reshape(2, -1) - survey.noise * _DOUBT)


def _find_window(
    signed: Floats, zeros: float, noise: float, peak: int
) -> tuple[float, float, float]:
    """The range of the bins that are clearly in use near the fullest, and their rows."""
    near = np.arange(max(peak - 4, 0), min(peak + 5, len(EDGES)))
    counts = signed[:, near]
    bar = np.where(np.abs(near - peak) <= 1, 2.2, 3.2) * noise
    used = counts > np.maximum(bar, max(_bar_beside(counts, noise), 0.01 * counts.max()))
    ends = np.array([[1.0], [-1.0]]) * EDGES[near]
    bounds = [
        *ends[used],
        *ends[used] / 4,
        *([0.0] if zeros > max(2.5 * noise, _bar_beside(counts, noise)) else []),
    ]
    rows = counts[used].sum() + max(zeros, 0)
    low, high = float(min(bounds)), float(max(bounds))
    return (0.0 if low > 0 and high == 1 else low), high, float(rows)


def _bar_beside(counts: Floats, noise: float) -> float:
    """Next to a very full bin, one stray bin would swamp the column's true spread."""
    return min(4.2 * noise, 0.15 * float(counts.max()))


def _locate(counts: Counts) -> tuple[float, float]:
    """The mean and the deviation, in bins. Bins that may be only noise are left out."""
    values, size = counts.values, len(counts.values)
    bar = math.sqrt(2 * math.log(size) + 2) * counts.noise
    clear = values > max(bar, _bar_beside(values, counts.noise))
    beside = np.convolve(clear, [1, 1, 1], "same") > 0
    mass = values.clip(0) * beside
    if mass.sum() <= max(values.sum(), 0) / 2:
        mass = values.clip(0) + counts.noise / 10
    mean = np.average(np.arange(size), weights=mass)
    variance = np.average((np.arange(size) - mean) ** 2, weights=mass)
    return float(mean), math.sqrt(max(variance, 0.25))


def category(name: str, weight: float) -> Inquiry:
    """The fullest buckets. One that is really empty does no harm, so doubtful ones are kept."""
    counts = yield Buckets(name, weight)
    if counts is None:
        return Column(name, levels=(), noised=True)
    clear = int((counts.values > 4 * counts.noise).sum())
    fullest = np.argsort(-counts.values)[: min(clear + SPARE_BUCKETS, MAX_LEVELS)]
    return Column(name, levels=tuple(f"#{index}" for index in sorted(fullest)), noised=True)


def labels(name: str, weight: float, binary: bool) -> Inquiry:
    counts = yield Buckets(name, weight)
    if counts is None:
        raise _unknown_labels(name)
    strength = counts.values / counts.noise
    fullest = np.argsort(-strength)[:MAX_LEVELS].tolist()
    likely = [index for index in fullest if strength[index] > (4.5 if binary else 3.5)]
    found = yield from _spell_out(name, weight, {index: strength[index] > 5 for index in likely})
    # The commonest spelling of each stands for it.
    names = [*{level_key(found[i], binary): found[i] for i in likely[::-1] if i in found}.values()]
    if binary and len(names) < 2:
        names = _complete_pair(names[0] if names else "1", strength)
    if len(names) < 2:
        raise _unknown_labels(name)
    return Column(name, levels=in_order(names, binary), noised=True)


def _spell_out(
    name: str, weight: float, certain: dict[int, bool]
) -> Generator[ColumnProbe, Counts | None, dict[int, str]]:
    """The text of each bucket. One that is not `certain` to be in use may go without."""
    found = {index: COMMON_LEVELS[index] for index in certain if index < len(COMMON_LEVELS)}
    # Common words are spelled out too, for their letter case.
    words = tuple(index for index in certain if as_number(found.get(index, "")) is None)
    evidence = np.zeros((len(words), 2 * SPELLED_BYTES, 16))
    unread = [index for index in certain if certain[index] and index not in found]
    weight *= 2.5 if unread else 1.0
    while words and (counts := (yield Spelling(name, weight, words))):
        evidence += counts.values.reshape(evidence.shape) / counts.noise**2
        for index, digits in zip(words, evidence, strict=True):
            found |= _spell(index, digits)
        if not (unread := [index for index in unread if index not in found]):
            break
        weight *= 3
    if unread:
        raise _unknown_labels(name)
    return found


def _spell(index: int, digits: Floats) -> dict[int, str]:
    """The likeliest text, if its hash confirms it."""
    data = bytes.fromhex("".join(f"{digit:x}" for digit in digits.argmax(axis=1)))
    text = data.partition(b"\0")[0].decode(errors="replace")
    return {index: text} if text and text.isprintable() and bucket(text) == index else {}


def _complete_pair(label: str, strength: Floats) -> list[str]:
    """A rare outcome's label can be lost in the noise, but the usual codings imply it."""
    if label == "2" or (label == "1" and strength[bucket("2")] > max(strength[bucket("0")], 3.5)):
        return ["1", "2"]
    pairs = [pair for pair in BINARY_WORDS if level_key(label) in pair]
    case = str.upper if label.isupper() else str.title if label.istitle() else str
    return [case(word) for word in pairs[0]] if pairs else [label]


def _unknown_labels(name: str) -> FedqError:
    return FedqError(
        f"The labels of `{name}` are too rare to be read through the privacy noise.",
        'State them under [task], such as labels = ["mild", "severe"].',
    )


def _unknown_magnitude(name: str) -> FedqError:
    return FedqError(
        f"There are too few patients to tell the size of `{name}` through the privacy noise.",
        "Add patients or sites, or raise privacy.epsilon.",
    )
