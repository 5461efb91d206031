"""Open groups, from ticket to verdict.

A group is all or nothing. Its landing is one commit: the model, the ledger line, each member's
verdict, and the end of the group. So it is applied exactly once, whenever the process dies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from fedq.protocol import rule
from fedq.protocol.encoding import Grid
from fedq.protocol.messages import Landing, ReadTicket, Signed, Status, Ticket, UpdateOffer, Verdict
from fedq.protocol.node import Array
from fedq_aggregator.core.federation import Federation, KnownSite
from fedq_aggregator.core.model import GlobalModel
from fedq_aggregator.core.uploads import Uploads

# A member is far slower once it has taken this many times as long as the first to finish.
_FAR_SLOWER = 3


class GroupRecord(msgspec.Struct):
    ticket: Signed
    ticket_s: float
    trained_s: list[tuple[float, float]]


@dataclass(eq=False)
class Group:
    id: bytes
    record: GroupRecord
    offers: dict[str, UpdateOffer]
    clock: float
    grid: Grid
    uploads: Uploads
    opened_s: float
    stalls_s: float = math.inf
    stalled: bool = False

    @property
    def key(self) -> str:
        return f"group/{self.id.hex()}"


class Groups:
    def __init__(self, federation: Federation, model: GlobalModel) -> None:
        self._federation, self._host, self._model = federation, federation.host, model
        self.open: dict[bytes, Group] = {}
        self.moving = 0  # Open and not stalled.
        self._to_review: dict[bytes, None] = {}
        for key in self._host.keys("group/"):
            if record := self._host.get(key, GroupRecord):
                self._track(record)

    def form(self, members: Sequence[KnownSite], roster: bytes) -> None:
        federation = self._federation
        members = sorted(members, key=lambda member: member.name)
        offers = tuple(member.record.offer for member in members if member.record.offer)
        ticket = Ticket(federation.job_id, roster, offers, self._model.snapshot.head)
        trained_s = [member.record.trained_s for member in members]
        signed = ticket.signed_by(federation.setup.identity)
        group = self._track(GroupRecord(signed, federation.elapsed_s, trained_s))
        self._host.put(group.key, group.record)
        for member in members:
            member.offer = member.record.offer = None
            federation.save(member)
            federation.tell(member)
            federation.touch(member)

    def tickets_for(self, site: KnownSite) -> tuple[Signed, ...]:
        held = site.status.tickets if site.status else ()
        return tuple(self.open[id].record.ticket for id in site.groups if id not in held)

    def verdicts_for(self, site: KnownSite) -> tuple[Verdict, ...]:
        verdicts = site.record.verdicts
        known = {*site.groups, *(verdict.ticket for verdict in verdicts)}
        held = site.status.tickets if site.status else ()
        return (*verdicts, *(Verdict(ticket) for ticket in held if ticket not in known))

    def on_status(self, site: KnownSite, status: Status) -> None:
        for group in [self.open[id] for id in site.groups]:
            willing = group.id in status.tickets or (
                status.offer is not None and status.offer.body in group.record.ticket.body
            )
            if not willing and site.name in group.uploads.missing:
                self._expire(group, f"{site.name} {'left' if site.gone else 'withdrew'}")
        if not site.gone:
            kept = [v for v in site.record.verdicts if v.ticket in status.tickets]
            if len(kept) < len(site.record.verdicts):
                site.record.verdicts = kept
                self._federation.save(site, before_packets=False)
        if self.verdicts_for(site):
            self._federation.tell(site)

    def holds_up(self, site: KnownSite) -> bool:
        """A site trains again once each of its groups has a verdict, or has stalled on others."""
        groups = (self.open[id] for id in site.groups)
        return any(not group.stalled or site.name in group.uploads.missing for group in groups)

    def awaiting(self, site: KnownSite) -> int:
        """How many groups lack its upload."""
        return sum(site.name in self.open[id].uploads.missing for id in site.groups)

    def review_groups_of(self, site: KnownSite) -> None:
        self._to_review |= site.groups

    def review(self) -> None:
        while self._to_review:
            id = next(iter(self._to_review))
            del self._to_review[id]
            if id in self.open:
                self._review(self.open[id])

    def expire_all(self) -> None:
        for group in list(self.open.values()):
            self._expire(group, "the job ended")

    def _track(self, record: GroupRecord) -> Group:
        ticket, id = ReadTicket.of(record.ticket, UpdateOffer), record.ticket.id
        offers = {offer.site: offer for offer in ticket.offers}
        head = ticket.body.head or self._model.snapshot.head
        grid = Grid(self._model.layout, self._federation.job.groups.bits, head.ranges, len(offers))
        review = partial(self._to_review.setdefault, id)
        uploads = Uploads(self._federation, id, grid.frame, list(offers), review)
        group = self.open[id] = Group(id, record, offers, head.clock, grid, uploads, self._host.now)
        self.moving += 1
        for member in self._members(group):
            member.groups[id] = None
        review()
        return group

    def _review(self, group: Group) -> None:
        now, timing, sites = self._host.now, self._federation.timing, self._federation.sites
        missing, expires_s = group.uploads.missing, group.uploads.progress_s + timing.expire_s
        if not missing:
            return self._open_sum(group)
        if removed := [name for name in missing if name not in sites]:
            return self._expire(group, f"{removed[0]} was removed")
        if now >= expires_s:
            return self._expire(group, f"waited too long for {', '.join(missing)}")
        if group.stalls_s == math.inf and len(missing) < len(group.offers):
            group.stalls_s = now + max(timing.stall_s, _FAR_SLOWER * (now - group.opened_s))
        absent = not all(sites[name].online for name in missing)
        if not group.stalled and (absent or now >= group.stalls_s):
            group.stalled = True
            self.moving -= 1
            for member in self._members(group):
                self._federation.touch(member)
        due_s = expires_s if group.stalled else min(group.stalls_s, expires_s)
        review = partial(self._to_review.setdefault, group.id)
        return self._federation.timers.set(group.key, due_s, review)

    def _open_sum(self, group: Group) -> None:
        sums = group.uploads.sum.open(len(group.offers))
        for member in self._members(group):
            member.spoiled = 0 if sums else member.spoiled + 1
        if sums is None:
            self._host.drop("masks_did_not_cancel")
            self._expire(group, "its masks did not cancel")
        elif self._model.widen(group.grid, sums[2]):
            self._expire(group, "values did not fit; the range has grown")
        else:
            self._land(group, sums)

    def _land(self, group: Group, sums: list[Array]) -> None:
        federation, record, offers = self._federation, self._model.record, group.offers
        clock, gain = record.clock, record.gain
        late_factor = rule.late_factor(clock - group.clock)
        self._model.land(group.grid, sums, sum(o.samples for o in offers.values()), late_factor)
        weights = {
            name: late_factor * rule.staleness_weight(group.clock - offer.base_clock) * share
            for name, offer in offers.items()
            if (share := offer.samples / federation.samples)
        }
        line = {
            "version": record.version,
            "time_s": federation.elapsed_s,
            "sites": list(offers),
            "staleness": [round(clock - offer.base_clock, 9) for offer in offers.values()],
            "weights": list(weights.values()),
            "clock": record.clock,
            "late_factor": late_factor,
            "gain": gain,
            "ticket": group.id[:8].hex(),
            "ticket_s": group.record.ticket_s,
            "trained_s": group.record.trained_s,
            "base_versions": [offer.base_version for offer in offers.values()],
        }
        self._host.append("ledger", line)
        self._host.flush()
        self._host.log("debug", "group landed", version=record.version, sites=list(offers))
        for member in self._members(group):
            member.record.landed += 1
            member.record.weight += weights[member.name]
        self._close(group, Landing(record.version, clock, late_factor))

    def _expire(self, group: Group, why: str) -> None:
        sites = list(group.offers)
        self._federation.chronicle("expired", sites=sites, ticket_s=group.record.ticket_s, why=why)
        self._host.log("info", "group expired", sites=sites, why=why)
        for member in self._members(group):
            member.record.base_version = -1  # Its update was lost, so it need not wait for news.
        self._close(group, None)

    def _close(self, group: Group, landing: Landing | None) -> None:
        federation = self._federation
        del self.open[group.id]
        self.moving -= not group.stalled
        group.uploads.close()
        federation.timers.cancel(group.key)
        self._host.put(group.key, None)
        for member in self._members(group):
            del member.groups[group.id]
            if landing:
                member.record.verdicts.append(Verdict(group.id, landing))
            federation.save(member)
            federation.tell(member)
            federation.touch(member)

    def _members(self, group: Group) -> list[KnownSite]:
        sites = self._federation.sites
        return [sites[name] for name in group.offers if name in sites]
