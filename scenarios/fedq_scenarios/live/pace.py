"""Compressing a scenario's time. The parties run on real seconds, and are told nothing else."""

import math
from pathlib import Path

from msgspec.structs import replace

from fedq.errors import FedqError
from fedq.job import Job, Timing
from fedq.provisioning.documents import Document
from fedq.provisioning.files import read_document
from fedq_scenarios.scenario import Scenario
from fedq_scenarios.schedule.windows import windows

MIN_SPEED, MAX_SPEED = 0.01, 1e6
# In real seconds. Below these, a busy machine would pass for a broken link or an absent site.
_LEAST = Timing(wait_s=2.0, stall_s=0.05, expire_s=5.0, silence_s=1.0)
# The default speed leaves the quickest training, and a link's mean spell, this many real seconds.
_TRAINING_S, _TRAINING_A_SITE_S, _SPELL_S = 0.3, 0.05, 2.0


class Pace(Document, frozen=True):
    """What a live run's processes read as they start."""

    speed: float
    # In real seconds.
    train_s: dict[str, float]
    crash: float


def pace_path(workspace: Path) -> Path:
    return workspace / "pace.json"


def crashing_path(workspace: Path) -> Path:
    """It exists for as long as the scenario's `faults.crash` holds."""
    return workspace / "crashing"


def read_pace(workspace: Path) -> Pace:
    return read_document(pace_path(workspace), Pace, "the pace of a live run")


def choose_pace(scenario: Scenario, speed: float | None) -> Pace:
    speed = default_speed(scenario) if speed is None else speed
    if not MIN_SPEED <= speed <= MAX_SPEED:
        raise FedqError(f"The speed must be from {MIN_SPEED} to {MAX_SPEED:,.0f}, not {speed:g}.")
    train_s = {site.name: site.train_s / speed for site in scenario.each_site}
    return Pace(speed, train_s, scenario.faults.crash)


def default_speed(scenario: Scenario) -> float:
    sites = scenario.each_site
    training_s = max(_TRAINING_S, _TRAINING_A_SITE_S * len(sites))
    limits = [min(site.train_s for site in sites) / training_s]
    for site in sites:
        online = windows(scenario, site)
        if spells := [min(stop, scenario.duration_s) - start for start, stop in online]:
            limits.append(sum(spells) / len(spells) / _SPELL_S)
    return float(max(1, math.floor(min(*limits, MAX_SPEED))))


def compressed(job: Job, speed: float) -> Job:
    timing = {}
    for name in Timing.__struct_fields__:
        asked_s = getattr(job.timing, name)
        timing[name] = max(asked_s / speed, min(asked_s, getattr(_LEAST, name)))
    return replace(job, timing=Timing(**timing))
