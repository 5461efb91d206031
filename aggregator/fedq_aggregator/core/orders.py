"""Asking sites to train, and taking their offers."""

from fedq.contract import Profile
from fedq.errors import Rejected
from fedq.protocol.messages import Order, Signed, Status, UpdateOffer, model_stream, vet_offer
from fedq.protocol.transfer import Source
from fedq_aggregator.core.federation import Federation, Member
from fedq_aggregator.core.groups import Groups
from fedq_aggregator.core.model import GlobalModel, Snapshot

# Each costs a sum in memory. An honest site owes more than one only after we have crashed.
_MOST_UNSENT = 4


class Orders:
    def __init__(
        self, federation: Federation, model: GlobalModel, groups: Groups, subject: bytes
    ) -> None:
        self._federation, self._model, self._subject = federation, model, subject
        self._groups = groups

    def give(self, member: Member, snapshot: Snapshot, *, forget: bool = False) -> None:
        """The link holds on to this version until the site has it, however many land meanwhile."""
        member.order = Order(member.record.sequence + 1, snapshot.head, forget)
        member.ordered_s = self._federation.elapsed_s
        member.link.provide(_stream(member.order), Source.of(snapshot.packed), at_once=True)
        self._federation.tell(member)
        self._federation.touch(member)

    def cancel(self, member: Member) -> None:
        if member.order:
            member.link.forget(_stream(member.order))
        member.order = None

    def discard_offer(self, member: Member) -> None:
        """The site drops it on its next order."""
        if member.offer:
            member.offer = member.record.offer = None
            member.record.base_version = -1
            self._federation.save(member)
            self._federation.touch(member)

    def on_status(self, member: Member, status: Status, *, returned: bool) -> None:
        record, order = member.record, member.order
        if status.offer != record.offer:
            self.discard_offer(member)
        if status.sequence > record.sequence:
            record.sequence = status.sequence
            self.cancel(member)
            self._federation.save(member, before_packets=False)
            if status.offer:
                self._take(member, status.offer)
        elif status.state != "joined" or status.training:
            self.cancel(member)
        elif order and returned and not member.link.progress(_stream(order)):
            self.cancel(member)  # It has none of that version yet, and there may be a newer one.

    def _take(self, member: Member, signed: Signed) -> None:
        offer, record = vet_offer(signed, UpdateOffer, member.key), member.record
        expected = self._federation.job_id, member.name, self._subject, record.sequence
        if (offer.job, offer.site, offer.subject, offer.sequence) != expected or not member.profile:
            raise Rejected("bad_offer")
        if self._groups.awaiting(member) > _MOST_UNSENT:
            raise Rejected("offer_before_upload")
        if offer.samples != member.profile.samples:  # It lost its state, and its data has grown.
            self._federation.set_profile(member, Profile(offer.samples, member.profile.description))
        if offer.base_version <= self._model.record.version:  # Else our own state was restored.
            member.offer, record.offer, record.base_version = offer, signed, offer.base_version
            now_s = self._federation.elapsed_s
            record.trained_s = member.ordered_s or now_s, now_s


def _stream(order: Order) -> str:
    return model_stream(order.head, order.sequence)
