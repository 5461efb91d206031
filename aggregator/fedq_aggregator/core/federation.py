"""What the parts of the aggregator share: the job, the clock, and all it knows of each site."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from fedq.contract import Charge, Profile
from fedq.errors import Rejected
from fedq.protocol.link import Link
from fedq.protocol.messages import (
    Order,
    Signed,
    SiteState,
    Spending,
    Status,
    UpdateOffer,
    Verdict,
)
from fedq.protocol.node import Host
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_aggregator.core.timers import Timers

_ANNOUNCEMENT_S, _ANNOUNCEMENT_BURST = 0.5, 40


class SiteRecord(msgspec.Struct):
    state: SiteState = "opening"
    spending: Signed | None = None
    sequence: int = 0
    offer: Signed | None = None  # In no ticket yet.
    trained_s: tuple[float, float] = (0.0, 0.0)
    base_version: int = -1
    verdicts: list[Verdict] = []  # Until the site shows that it has them.
    landed: int = 0
    weight: float = 0.0


@dataclass(eq=False)
class KnownSite:
    name: str
    key: bytes
    link: Link
    record: SiteRecord
    profile: Profile | None
    # Its newest status about this job, since the aggregator started.
    status: Status | None = None
    # Whether it was online when the aggregator last looked.
    online: bool = False
    # The session of its last status, while it stays online.
    session: bytes = b""
    # Whether its present process has sent its profile.
    introduced: bool = False
    offer: UpdateOffer | None = None
    order: Order | None = None
    ordered_s: float = 0.0
    # How many of its groups in a row failed to open.
    spoiled: int = 0
    announced_until_s: float = 0.0
    groups: dict[bytes, None] = field(default_factory=dict)

    @property
    def gone(self) -> bool:
        return self.record.state in ("failed", "left")

    @property
    def may_train(self) -> bool:
        """Now or later: a site that has yet to join counts."""
        return not self.gone and self.record.state != "spent"

    @property
    def updates_spent(self) -> int:
        return self.record.sequence - (self.offer is not None)

    @property
    def in_job(self) -> bool:
        return self.profile is not None and not self.gone

    def spent_on(self, job: bytes) -> tuple[Charge, ...]:
        spending = self.record.spending
        return spending.read(Spending).jobs.get(job.hex(), ()) if spending else ()


class Federation:
    def __init__(
        self, host: Host, setup: AggregatorSetup, job_id: bytes, started_s: float, chunk_bytes: int
    ) -> None:
        self.host, self.setup, self.job_id = host, setup, job_id
        self.job, self.timing = setup.job, setup.job.timing
        self.timers = Timers()
        # Sites to look at again, and sites whose link may have something to send. These are
        # dicts because a set's order differs between runs, and runs must replay.
        self.changed: dict[str, KnownSite] = {}
        self.stirred: dict[str, KnownSite] = {}
        self._started_s = started_s
        # A site that was removed still counts, as its share of the memory fades.
        self.samples = sum(
            p.samples for key in host.keys("profile/") if (p := host.get(key, Profile))
        )
        self.sites = {
            name: self._restore(name, key, chunk_bytes)
            for name, key in sorted(setup.roster.sites.items())
        }

    @property
    def elapsed_s(self) -> float:
        return round(self.host.now - self._started_s, 4)

    def touch(self, site: KnownSite) -> None:
        self.changed[site.name] = self.stirred[site.name] = site

    def tell(self, site: KnownSite) -> None:
        """Its brief has news."""
        site.link.restate()
        self.stirred[site.name] = site

    def tell_all(self) -> None:
        for site in self.sites.values():
            self.tell(site)

    def save(self, site: KnownSite, *, before_packets: bool = True) -> None:
        self.host.put(f"member/{site.name}", site.record, before_packets=before_packets)

    def set_profile(self, site: KnownSite, profile: Profile) -> None:
        self.samples += profile.samples - (site.profile.samples if site.profile else 0)
        site.profile = profile
        self.host.put(f"profile/{site.name}", profile)

    def chronicle(self, event: str, **details: Any) -> None:
        line = {"time_s": self.elapsed_s, "event": event, **details}
        self.host.append("timeline", line, before_packets=False)

    def announce(self, site: KnownSite, event: str, *, quietly: bool = False) -> None:
        """A change at a site. One that flaps faster than any link cannot fill the disk."""
        owed_s = max(site.announced_until_s - self.host.now, 0)
        if owed_s < _ANNOUNCEMENT_BURST * _ANNOUNCEMENT_S:
            site.announced_until_s = self.host.now + owed_s + _ANNOUNCEMENT_S
            self.chronicle(event, site=site.name)
            level = "debug" if quietly else "warning" if event in ("failed", "left") else "info"
            self.host.log(level, f"site {event.replace('_', ' ')}", site=site.name)

    def _restore(self, name: str, key: bytes, chunk_bytes: int) -> KnownSite:
        link = Link(self.host, self.setup.identity, key, chunk_bytes, calls=False)
        link.silence_s = self.timing.silence_s
        record = self.host.get(f"member/{name}", SiteRecord) or SiteRecord()
        record.spending = record.spending or self.setup.spending.get(name)
        if record.state != "spent":
            record.state = "opening"  # One that had failed gets another try.
        site = KnownSite(name, key, link, record, self.host.get(f"profile/{name}", Profile))
        try:
            if record.spending:
                record.spending.open(Spending, key)
            site.offer = record.offer.open(UpdateOffer, key) if record.offer else None
        except Rejected:  # It was enrolled again, with new keys.
            record.spending = record.offer = None
        # Until it has had time to answer, or a restart would stall every group.
        site.online = link.online = site.profile is not None
        return site
