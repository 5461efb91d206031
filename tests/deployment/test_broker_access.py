"""Who gets into the generated Mosquitto, what they may do there, and what they are told."""

import asyncio
import dataclasses
from pathlib import Path

import aiomqtt
import psutil
import pytest

from fedq.errors import FedqError
from fedq.protocol import topics
from fedq.provisioning import check
from fedq.runtime import probe


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(probe, "_VERDICT_S", 0.3)
    monkeypatch.setattr(check, "_ECHO_S", 1.5)


async def refusal(endpoint):
    with pytest.raises(aiomqtt.MqttError) as caught:
        async with endpoint.client("test"):
            pass
    return str(caught.value)


def test_check_passes_each_step_and_the_broker_is_on_loopback_only(trio):
    steps = [line.split()[1] for line in trio.fedq("check", "a").splitlines()]
    assert steps == ["expiry", "name", "port", "certificate", "login", "acl", "packet"]
    assert "packet" in trio.fedq("check", "fed")
    sockets = psutil.Process(trio.broker.pid).net_connections()
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", trio.port)]


def test_no_certificate_is_refused(trio):
    bare = dataclasses.replace(trio.site("a").endpoint(), certificate=None, key=None)
    assert "needs a certificate" in asyncio.run(refusal(bare))
    trio.site("a").certificate_path.unlink()
    with pytest.raises(FedqError, match="no certificate at"):
        trio.fedq("site", "run", "a")


def test_an_expired_certificate_is_refused_until_it_is_renewed(trio):
    trio.fed.renew(days=-1)
    trio.join("a")
    assert "has expired" in asyncio.run(refusal(trio.site("a").endpoint()))
    with pytest.raises(FedqError, match=r"expired on .* `fedq renew`"):
        trio.fedq("check", "a")
    trio.fedq("renew", "fed", "--days", "10")
    trio.fedq("site", "join", "a", "fed/invitations/a.json")  # The same roster: nothing is asked.
    assert "Our certificate expires on" in trio.fedq("check", "a")


def test_a_removed_site_is_refused_under_each_certificate_it_ever_had(trio):
    def reloads():
        return Path("broker.log").read_text().count("Reloading")

    trio.fedq("renew", "fed")
    trio.until(lambda: reloads() == 1)
    newer = Path("fed/invitations/c.json").rename("c.json")
    trio.fedq("remove", "fed", "c")
    trio.until(lambda: reloads() == 2)
    for _ in ("first", "renewed"):
        with pytest.raises(FedqError, match="removed from the federation"):
            trio.fedq("check", "c")
        trio.fedq("site", "join", "c", newer)
    trio.fedq("check", "a")


def test_a_running_broker_takes_up_its_renewed_certificate(trio):
    def brokers_certificate():
        return dict(probe.probe(trio.site("a").endpoint()))["certificate"]

    before = brokers_certificate()
    trio.fedq("renew", "fed", "--days", "99")
    trio.until(lambda: brokers_certificate() != before)


async def test_a_site_is_confined_to_its_own_topics(trio):
    name = trio.fed.register().roster.federation
    up, down = topics.uplink(name, "b"), topics.downlink(name, "b")
    own_up, own_down = topics.uplink(name, "a"), topics.downlink(name, "a")
    async with (
        trio.fed.endpoint().client("1") as aggregator,
        trio.site("b").endpoint().client("2") as b,
        trio.site("a").endpoint().client("b") as a,  # Asking for b's client id displaces nobody.
    ):
        for client in (aggregator, a, b):
            await client.subscribe("#")
        for topic in (up, down, own_up):
            await a.publish(topic, "from a", qos=1)
        for topic in (down, own_down):
            await aggregator.publish(topic, "from the aggregator", qos=1)
        first = [await anext(client.messages) for client in (aggregator, a, b)]
    assert [str(message.topic) for message in first] == [own_up, own_down, down]
    assert first[2].payload == b"from the aggregator"


def test_check_names_a_missing_acl_and_a_small_packet_limit(deployment, mosquitto):
    deployment.provision("a", "b")
    deployment.edit("fed/broker/acl", "user a\n", "user z\n")
    deployment.edit("fed/broker/mosquitto.conf", "max_packet_size 540672", "max_packet_size 99000")
    deployment.start_broker(mosquitto)
    with pytest.raises(FedqError, match="access rules do not let a use"):
        deployment.fedq("check", "a")
    with pytest.raises(FedqError, match="540672 bytes does not get through"):
        deployment.fedq("check", "b")
    deployment.edit("b/site.toml", "# keepalive_s = 30", "chunk_bytes = 65536")
    assert "81920 bytes get through" in deployment.fedq("check", "b")


def test_check_names_a_closed_port_and_a_broker_under_another_name(deployment, mosquitto):
    deployment.provision("a")
    with pytest.raises(FedqError, match=r"Port \d+ of 127.0.0.1 cannot be reached"):
        deployment.fedq("check", "a")
    deployment.start_broker(mosquitto)
    deployment.edit(
        "a/site.toml", "# keepalive_s = 30", f'url="mqtts://localhost:{deployment.port}"'
    )
    with pytest.raises(FedqError, match="broker's certificate is not accepted: Hostname mismatch"):
        deployment.fedq("check", "a")
