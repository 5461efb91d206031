"""What a site demands of a ticket before it masks anything for it. The aggregator may lie."""

from collections.abc import Sequence

from fedq.errors import Rejected
from fedq.job import MAX_GROUP_SITES, MAX_SUM_SITES
from fedq.protocol.masks import Mask, pairwise_masks
from fedq.protocol.messages import O, Offer, Signed, SumOffer, Ticket, UpdateOffer
from fedq_sites.core.seat import Seat


def check_update_ticket(seat: Seat, signed: Signed, mine: Signed, tensors: int) -> None:
    ticket, offers = _check(seat, signed, mine, UpdateOffer, MAX_GROUP_SITES)
    if ticket.head is None or len(ticket.head.ranges) != tensors:
        raise Rejected("bad_head")
    if seat.job.in_pods:
        pod = seat.setup.roster.pod_of[seat.setup.name]
        # Members that differ in weight or memory could be told apart across the pod's sums.
        if sorted(o.site for o in offers) != list(pod) or len({o.footing for o in offers}) > 1:
            raise Rejected("broken_pod")


def check_sum_ticket(seat: Seat, signed: Signed, mine: Signed) -> list[str]:
    """Returns its members."""
    _, offers = _check(seat, signed, mine, SumOffer, MAX_SUM_SITES)
    if len({(offer.attempt, offer.words) for offer in offers}) > 1:
        raise Rejected("other_subject")
    return sorted(offer.site for offer in offers)


def masks_for(seat: Seat, secret: bytes, offers: Sequence[Offer], ticket: Signed) -> list[Mask]:
    keys = {offer.site: offer.key for offer in offers}
    return pairwise_masks(seat.setup.name, secret, keys, ticket.id)


def _check(
    seat: Seat, signed: Signed, mine: Signed, kind: type[O], most: int
) -> tuple[Ticket, list[O]]:
    pinned = seat.setup.roster
    ticket = signed.open(Ticket, pinned.aggregator)
    if mine not in ticket.offers:
        raise Rejected("not_our_ticket")
    if len(ticket.offers) < seat.job.groups.min_size:
        raise Rejected("too_few_sites")
    if len(ticket.offers) > most:
        raise Rejected("too_many_sites")
    offers = [offer.read(kind) for offer in ticket.offers]
    for offer, envelope in zip(offers, ticket.offers, strict=True):
        if offer.site not in pinned.sites or ticket.roster not in offer.rosters:
            raise Rejected("other_roster")
        if envelope != mine:
            envelope.open(kind, pinned.sites[offer.site])
    if len({offer.site for offer in offers}) < len(offers):
        raise Rejected("site_twice")
    if len({offer.key for offer in offers}) < len(offers):
        raise Rejected("copied_key")
    if {ticket.job, *(offer.job for offer in offers)} != {seat.id}:
        raise Rejected("other_job")
    if len({offer.subject for offer in offers}) > 1:
        raise Rejected("other_subject")
    return ticket, offers
