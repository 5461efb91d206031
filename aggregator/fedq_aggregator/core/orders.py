"""Asking sites to train, and taking their offers."""

from fedq.contract import Profile
from fedq.errors import Rejected
from fedq.protocol.messages import Order, Signed, Status, UpdateOffer, model_stream, vet_offer
from fedq.protocol.transfer import Source
from fedq_aggregator.core.federation import Federation, KnownSite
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

    def give(self, site: KnownSite, snapshot: Snapshot, *, forget: bool = False) -> None:
        """The link holds on to this version until the site has it, however many land meanwhile."""
        site.order = Order(site.record.sequence + 1, snapshot.head, forget)
        site.ordered_s = self._federation.elapsed_s
        site.link.provide(_stream(site.order), Source.of(snapshot.packed), at_once=True)
        self._federation.tell(site)
        self._federation.touch(site)

    def cancel(self, site: KnownSite) -> None:
        if site.order:
            site.link.forget(_stream(site.order))
        site.order = None

    def discard_offer(self, site: KnownSite) -> None:
        """The site drops it on its next order."""
        if site.offer:
            site.offer = site.record.offer = None
            site.record.base_version = -1
            self._federation.save(site)
            self._federation.touch(site)

    def on_status(self, site: KnownSite, status: Status, *, returned: bool) -> None:
        record, order = site.record, site.order
        if status.offer != record.offer:
            self.discard_offer(site)
        if status.sequence > record.sequence:
            record.sequence = status.sequence
            self.cancel(site)
            self._federation.save(site, before_packets=False)
            if status.offer:
                self._take(site, status.offer)
        elif status.state != "joined" or status.training:
            self.cancel(site)
        elif order and returned and not site.link.progress(_stream(order)):
            self.cancel(site)  # It has none of that version yet, and there may be a newer one.

    def _take(self, site: KnownSite, signed: Signed) -> None:
        offer, record = vet_offer(signed, UpdateOffer, site.key), site.record
        expected = self._federation.job_id, site.name, self._subject, record.sequence
        if (offer.job, offer.site, offer.subject, offer.sequence) != expected or not site.profile:
            raise Rejected("bad_offer")
        if self._groups.awaiting(site) > _MOST_UNSENT:
            raise Rejected("offer_before_upload")
        if offer.samples != site.profile.samples:  # It lost its state, and its data has grown.
            self._federation.set_profile(site, Profile(offer.samples, site.profile.description))
        if offer.base_version <= self._model.record.version:  # Else our own state was restored.
            site.offer, record.offer, record.base_version = offer, signed, offer.base_version
            now_s = self._federation.elapsed_s
            record.trained_s = site.ordered_s or now_s, now_s


def _stream(order: Order) -> str:
    return model_stream(order.head, order.sequence)
