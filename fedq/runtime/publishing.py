"""MQTT 3.1.1 PUBLISH packets at QoS 0, in and out of paho.

paho's own methods copy a payload twice to parse it, and once before each write: several percent
of the time of a large update. So this module reaches for paho's private names, and pyproject.toml
admits only the releases that they were checked against.
"""

from collections.abc import Callable
from contextlib import suppress

from paho.mqtt.client import PUBLISH, Client, MQTTMessageInfo
from paho.mqtt.enums import MQTTErrorCode

from fedq.protocol.node import Received

_QOS_BITS = 0b110
# paho wants one with each packet, to mark as sent. Nobody waits on it.
_RECEIPT = MQTTMessageInfo(0)


def publish(paho: Client, topic: str, payload: bytearray) -> None:
    name, head = topic.encode(), bytearray([PUBLISH])
    paho._pack_remaining_length(head, 2 + len(name) + len(payload))
    paho._pack_str16(head, name)
    # paho slices what is left before each write, which a view does without a copy.
    paho._packet_queue(PUBLISH, memoryview(head + payload), 0, 0, _RECEIPT)  # type: ignore[arg-type]


def deliver_to(paho: Client, on_message: Callable[[Received], None]) -> None:
    def handle_publish() -> MQTTErrorCode:
        # paho makes a new buffer for each packet, so this one is ours to keep.
        body = paho._in_packet["packet"]
        start = 2 + int.from_bytes(body[:2], "big")
        if not 2 < start <= len(body) or paho._in_packet["command"] & _QOS_BITS:
            return MQTTErrorCode.MQTT_ERR_PROTOCOL  # We subscribe at QoS 0.
        with suppress(UnicodeDecodeError):
            topic = body[2:start].decode()
            del body[:start]
            on_message(Received(topic, body))
        return MQTTErrorCode.MQTT_ERR_SUCCESS

    paho._handle_publish = handle_publish  # type: ignore[method-assign]
