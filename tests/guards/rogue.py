"""Parties that hold valid keys and run the real logic, but alter what they send."""

from contextlib import suppress

import msgspec
from hypothesis import strategies as st
from msgspec import inspect
from msgspec.structs import replace

from fedq.contract import decode
from fedq.errors import Rejected
from fedq.protocol import topics
from fedq.protocol.link import Header
from fedq.protocol.messages import (
    Brief,
    Signed,
    Spending,
    Status,
    SumOffer,
    Terms,
    Ticket,
    UpdateOffer,
    encode,
)
from fedq.protocol.sealing import Sealer
from fedq_aggregator.core.aggregator import Aggregator
from fedq_scenarios.scenario import AGGREGATOR
from fedq_sites.core.site import Site
from guards.world import identity


def rogue(alter, kind=Site):
    """`alter(node, header, chunk)` gives the header and chunk to send, or None to send nothing.

    The state in its report is decoded.
    """

    class Rogue(kind):
        def poll(self, now):
            effects = super().poll(now)
            packets = ((topic, self._altered(topic, packet)) for topic, packet in effects.packets)
            effects.packets = [packet for packet in packets if packet[1]]
            return effects

        def _altered(self, topic, packet):
            me = self.setup.identity if kind is Site else identity(AGGREGATOR)
            peer = identity(AGGREGATOR if kind is Site else topics.party_of(topic))
            raw, chunk = Sealer(peer, me.public, bytes).unseal(packet)
            header = decode(bytes(raw), Header)
            if report := header.report:
                with suppress(Rejected):
                    state = decode(report.state, Brief if kind is Aggregator else Status)
                    header = replace(header, report=replace(report, state=state))
            if altered := alter(self, header, bytes(chunk)):
                sealer = Sealer(me, peer.public, self.host.entropy)
                return sealer.seal(encode(altered[0]), altered[1])
            return None

    return Rogue


def restating(change):
    """A site that sends `change(status)` in place of its status."""

    def alter(node, header, chunk):
        if (report := header.report) and isinstance(report.state, Status):
            header = replace(header, report=replace(report, state=change(report.state)))
        return header, chunk

    return rogue(alter)


def twisted(message, lie, signer):
    """With the field that `lie` names set wherever it occurs, and signed again where need be."""
    kind, field, value = lie
    match message:
        case Signed() if kind is not Signed:
            for signable in UpdateOffer, SumOffer, Ticket, Spending, Terms:
                with suppress(Rejected):
                    inner = message.open(signable, signer.public)
                    return twisted(inner, lie, signer).signed_by(signer)
        case msgspec.Struct() if type(message) is kind:
            return replace(message, **{field: value})
        case msgspec.Struct():
            fields = msgspec.structs.asdict(message).items()
            return replace(message, **{name: twisted(each, lie, signer) for name, each in fields})
        case tuple():
            return tuple(twisted(each, lie, signer) for each in message)
        case dict():
            return {key: twisted(each, lie, signer) for key, each in message.items()}
    return message


def lies_in(*kinds):
    """(message, field, value): values at the edges of what the field allows, and some beyond."""
    junk = st.sampled_from([None, -1, 2**64 - 1, float("nan"), "\x1b[2J", [[]], {1: 2}])
    fields = [(kind, field) for kind in kinds for field in inspect.type_info(kind).fields]
    return st.sampled_from(fields).flatmap(
        lambda pair: st.tuples(
            st.just(pair[0]),
            st.just(pair[1].name),
            st.integers(0, 7).flatmap(lambda n: junk if n == 7 else _edges(pair[1].type)),
        )
    )


def _edges(kind):
    match kind:
        case inspect.IntType() | inspect.FloatType():
            least = kind.ge or (1e-300 if kind.gt is not None else 0)
            return st.sampled_from([least, 1, 2, 16384, kind.le or 2**63 - 1])
        case inspect.BytesType():
            return st.sampled_from([b"", b"\xc1", bytes(32), b"\x80", b"x" * 32])
        case inspect.StrType():
            return st.sampled_from(["", "a", "../../x", "x" * 64])
        case inspect.BoolType():
            return st.booleans()
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.UnionType():
            return st.one_of(*map(_edges, kind.types))
        case inspect.VarTupleType():
            return st.lists(_edges(kind.item_type), max_size=3).map(tuple)
        case inspect.DictType():
            return st.dictionaries(_edges(kind.key_type), _edges(kind.value_type), max_size=3)
        case inspect.StructType():
            return st.builds(kind.cls, **{field.name: _edges(field.type) for field in kind.fields})
    return st.none()
