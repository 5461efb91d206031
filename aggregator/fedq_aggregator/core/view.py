"""Where a job stands, in plain data."""

from typing import Any

from fedq_aggregator.core.course import Course
from fedq_aggregator.core.federation import Federation, Member
from fedq_aggregator.core.matching import Matching


def describe(federation: Federation, course: Course, *, connected: bool) -> dict[str, Any]:
    training = course.training
    clock = training.model.record.clock if training else 0.0
    groups = training.groups.open.values() if training else ()
    return {
        "role": "aggregator",
        "connected": connected,
        "job": {"id": federation.job_id.hex(), "settings": federation.job},
        "phase": course.phase,
        "cause": course.failure,
        "time_s": federation.elapsed_s,
        "version": training.model.record.version if training else 0,
        "clock": clock,
        "landed": training.model.record.updates if training else 0,
        "target": training.target if training else 0,
        "since_landing_s": federation.elapsed_s - training.model.record.landed_s
        if training
        else None,
        "sites": {name: _site(federation, m, clock) for name, m in federation.members.items()},
        "groups": [
            {
                "sites": list(group.offers),
                "waiting_for": group.uploads.missing,
                "stalled": group.stalled,
                "age_s": federation.elapsed_s - group.record.ticket_s,
            }
            for group in groups
        ],
        "questions": [
            {"name": inquiry.question.name, "waiting_for": inquiry.waiting_for}
            for inquiry in course.inquiries
        ],
        "dropped": dict(federation.host.dropped),
    }


def _site(federation: Federation, member: Member, clock: float) -> dict[str, Any]:
    base_clock: float | None
    if member.offer:
        activity, base_clock = "ready", member.offer.base_clock
    elif Matching.is_working(member):
        activity, base_clock = "training", member.order.head.clock if member.order else None
    else:
        activity, base_clock = "in a group" if member.groups else "idle", None
    return {
        "online": member.online,
        "state": member.record.state if member.status or member.profile else "absent",
        "activity": activity,
        "roster_is_behind": member.status is not None
        and member.status.roster_revision < federation.setup.roster.revision,
        "samples": member.profile.samples if member.profile else None,
        "landed": member.record.landed,
        "weight": member.record.weight,
        "staleness": None if base_clock is None else clock - base_clock,
        "charges": member.spent_on(federation.job_id),
        "received_bytes": member.link.received_bytes,
        "sent_bytes": member.link.sent_bytes,
    }
