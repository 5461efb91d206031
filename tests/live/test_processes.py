"""`fedq run` and the services as real processes: killed, short of disk, and sent junk."""

import json
import os
import random
import resource
import threading
import zlib
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from paho.mqtt import client as paho

from fedq.job import read_job
from fedq.protocol.sealing import MAX_PACKET_BYTES, WIRE_VERSION
from fedq_broker.local import LocalBroker
from fedq_scenarios.local.workspace import Plan, Workspace

slow = pytest.mark.slow


@pytest.mark.parametrize("updates", [9, pytest.param(90, marks=slow)])
def test_a_broker_that_is_killed_every_few_groups(trial, each_broker, updates):
    job = trial(updates)
    run = job.run("--broker", each_broker.url)
    for version in range(1, updates - 1, 3):
        job.reach(version, then=1)
        each_broker.kill()
        each_broker.start()
    job.finish(run)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("rounds", [3, pytest.param(24, marks=slow)])
def test_kill_9_of_any_or_all_and_then_the_same_command(trial, rounds):
    job, chance = trial(4 * rounds + 2), random.Random(rounds)
    for number in range(rounds):
        run = job.run()
        job.reach(4 * number + 1, then=1)
        family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        if number % 3 == 0:  # One party, which the run itself brings back.
            pid = job.status(chance.choice(["aggregator", *job.data]))["pid"]
            next(each for each in family if each.pid == pid).kill()
            job.reach(4 * number + 3, then=1)
            victims = family[:1]
        else:
            victims = family if number % 3 == 1 else [*chance.sample(family, 4), family[0]]
        kill(victims)
        run.communicate()  # Returns once every party has gone.
        kill(family)  # A broker lives on if the shell that watches over it was killed.
    job.finish(job.run())


def limit_files(process, size):
    """As on a full disk, no file can be written past this size."""
    with suppress(psutil.NoSuchProcess):
        process.rlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_local_run_on_a_full_disk_says_so_and_resumes(trial):
    job = trial(5)
    run = job.run()
    job.reach(2)
    for process in psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True):
        limit_files(process, 0)
    job.allow(3)
    said = run.communicate(timeout=60)[1]
    assert "Check that the disk has room" in said
    assert "Traceback" not in said
    job.finish(job.run())


@pytest.fixture
def services(trial, broker):
    """A job whose parties run as they do when deployed, each by its own command."""
    job = trial(6)
    workspace = Workspace(job.out, Plan(read_job(job.job), job.data, job.trainer))
    job.out.mkdir()
    workspace.prepare(1 << 19)
    for path in job.out.glob("parties/*/*.toml"):
        path.write_text(path.read_text().replace("[broker]\n", f'[broker]\nurl = "{broker.url}"\n'))
        assert broker.url in path.read_text()

    def start(party):
        if party == "aggregator":
            folder = workspace.folder(party)
            return job.spawn("aggregator", "run", folder, job.job, "--out", job.out)
        return job.spawn("site", "run", workspace.folder(party))

    running = {party: start(party) for party in ("aggregator", *job.data)}
    job.reach(1)
    return job, running, start


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_a_second_process_and_a_damaged_file_lose_nothing(services):
    job, running, start = services
    assert "is using" in job.ends(start("a"), ok=False)
    assert "Another job is running" in job.ends(start("aggregator"), ok=False)

    for version, party in (2, "a"), (3, "aggregator"):
        limit_files(psutil.Process(running[party].pid), 8000)
        job.allow(version)
        said = job.ends(running[party], ok=False)
        assert "Check that the disk has room" in said
        running[party] = start(party)
        job.reach(version)

    for party, state in ("b", job.out / "parties/b/state"), ("aggregator", job.out / "state"):
        running[party].terminate()
        running[party].communicate()
        whole = (state / "state.db").read_bytes()
        (state / "state.db").write_bytes(whole[:4096] + bytes(len(whole) - 4096))
        assert "is damaged" in job.ends(start(party), ok=False)
        (state / "state.db").write_bytes(whole)
        running[party] = start(party)
    job.finish(running["aggregator"])


@contextmanager
def listening(broker):
    """Yields a client that is subscribed to everything, and the messages that it has had."""
    client, heard, ready = paho.Client(paho.CallbackAPIVersion.VERSION2), [], threading.Event()
    client.on_message = lambda _client, _data, got: heard.append((got.topic, bytes(got.payload)))
    client.on_subscribe = lambda *_: ready.set()
    client.connect("127.0.0.1", broker.port)
    client.subscribe("#")
    client.loop_start()
    try:
        assert ready.wait(30)
        yield client, heard
    finally:
        client.disconnect()
        client.loop_stop()


def test_a_subscriber_to_everything_sees_only_noise(trial, broker):
    """Every parameter is the same number, so the least structure that got through would show."""
    job = trial(3, size=50_000)
    with listening(broker) as (_, heard):
        job.finish(job.run("--broker", broker.url))
    for direction in "/up/", "/down/":
        payloads = [payload for topic, payload in heard if direction in topic]
        assert {payload[0] for payload in payloads} == {WIRE_VERSION}
        seen = b"".join(payload[1:] for payload in payloads)
        assert len(seen) > 3 * 3 * 200_000
        counts = np.bincount(np.frombuffer(seen, np.uint8), minlength=256)
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 450  # χ², 255 degrees.
        assert len(zlib.compress(seen)) > len(seen)
        blocks = [p[at : at + 16] for p in payloads for at in range(1, len(p) - 16, 16)]
        assert len(set(blocks)) == len(blocks)
    assert {topic.split("/")[2] for topic, _ in heard} == {"up", "down", "echo"}


def test_bad_messages_are_dropped_and_counted_and_stop_nothing(trial):
    job = trial(4)
    # Our Mosquitto would itself refuse the large ones.
    with LocalBroker("embedded") as broker, listening(broker) as (client, heard):
        run = job.run("--broker", broker.url)
        job.reach(2)
        for party, ending in ("aggregator", "/up/a"), ("a", "/down/a"):
            topic, real = [each for each in heard if each[0].endswith(ending)][-1]
            bad = {
                "malformed": b"{}",
                "forged": real[:-1] + bytes([real[-1] ^ 1]),
                "repeated": real,
                "oversized": real[:1] + os.urandom(MAX_PACKET_BYTES),
            }
            for payload in bad.values():
                client.publish(topic, payload)
            counted = dict.fromkeys(bad, 1).items()  # A reconnection may drop other kinds too.
            job.until(lambda p=party, counted=counted: job.status(p)["dropped"].items() >= counted)
        client.publish(topic.replace("/down/a", "/up/stranger"), real)
        job.finish(run)
    assert json.loads((job.out / "summary.json").read_text())["dropped"]["unknown_site"] == 1
