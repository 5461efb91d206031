"""A site's steps in any sum: it offers, checks the ticket, and uploads under masks.

The aggregator may lie, so nothing is masked for a ticket that fails a check.
"""

from collections.abc import Sequence
from typing import Any

from fedq.errors import Rejected
from fedq.job import MAX_GROUP_SITES, MAX_SUM_SITES
from fedq.protocol.masks import Fill, Frame, Mask, MaskedUpload, pairwise_masks, public_key
from fedq.protocol.messages import (
    O,
    Offer,
    ReadTicket,
    Signed,
    SumOffer,
    Ticket,
    UpdateOffer,
    stream_name,
)
from fedq.protocol.transfer import Source
from fedq_sites.core.seat import Seat


def sign_offer(seat: Seat, kind: type[Offer], secret: bytes, subject: bytes, **more: Any) -> Signed:
    offer = kind(seat.id, seat.setup.name, seat.rosters, public_key(secret), subject, **more)
    return offer.signed_by(seat.setup.identity)


def check_update_ticket(
    seat: Seat, ticket: ReadTicket[UpdateOffer], mine: Signed, tensors: int
) -> None:
    _check(seat, ticket, mine, MAX_GROUP_SITES)
    if ticket.body.head is None or len(ticket.body.head.ranges) != tensors:
        raise Rejected("bad_head")
    if seat.job.in_pods:
        pod = seat.setup.roster.pod_of[seat.setup.name]
        # Members that differ in weight or memory could be told apart across the pod's sums.
        if sorted(ticket.members) != list(pod) or len({o.footing for o in ticket.offers}) > 1:
            raise Rejected("broken_pod")


def check_sum_ticket(seat: Seat, ticket: ReadTicket[SumOffer], mine: Signed) -> None:
    _check(seat, ticket, mine, MAX_SUM_SITES)
    if len({(offer.attempt, offer.words) for offer in ticket.offers}) > 1:
        raise Rejected("other_subject")


def provide_upload(
    seat: Seat,
    ticket: ReadTicket[O],
    secret: bytes,
    frame: Frame,
    fills: Sequence[Fill],
    *self_masks: Mask,
) -> str:
    """Returns the name of its stream."""
    keys = {offer.site: offer.key for offer in ticket.offers}
    masks = [*self_masks, *pairwise_masks(seat.setup.name, secret, keys, ticket.signed.id)]
    upload, stream = MaskedUpload(frame, fills, masks), stream_name("upload", ticket.signed.id)
    seat.link.provide(stream, Source(upload.size, upload.read))
    return stream


def _check(seat: Seat, ticket: ReadTicket[O], mine: Signed, most: int) -> None:
    pinned, offers = seat.setup.roster, ticket.offers
    ticket.signed.verify(Ticket, pinned.aggregator)
    if mine not in ticket.body.offers:
        raise Rejected("not_our_ticket")
    if len(offers) < seat.job.groups.min_size:
        raise Rejected("too_few_sites")
    if len(offers) > most:
        raise Rejected("too_many_sites")
    for offer, signed in zip(offers, ticket.body.offers, strict=True):
        if offer.site not in pinned.sites or ticket.body.roster not in offer.rosters:
            raise Rejected("other_roster")
        if signed != mine:
            signed.verify(type(offer), pinned.sites[offer.site])
    if len(set(ticket.members)) < len(offers):
        raise Rejected("site_twice")
    if len({offer.key for offer in offers}) < len(offers):
        raise Rejected("copied_key")
    if {ticket.body.job, *(offer.job for offer in offers)} != {seat.id}:
        raise Rejected("other_job")
    if len({offer.subject for offer in offers}) > 1:
        raise Rejected("other_subject")
