"""Sites and the aggregator as services, over mutual TLS on the generated Mosquitto."""

import asyncio
import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from fedq.errors import FedqError
from fedq.protocol import topics
from fedq.protocol.sealing import WIRE_VERSION
from support.command import fedq

ENDLESS = 100_000


def test_the_heart_job_trains_from_nothing_with_default_privacy(deployment, mosquitto, real_data):
    names = ["cleveland", "hungary", "long_beach"]
    fedq("init", "fed", "--broker", deployment.url)
    for name in names:
        fedq("site", "init", name, "--name", name, "--data", real_data / "heart" / f"{name}.csv")
    fedq("enroll", "fed", *(f"{name}/card.json" for name in names))
    deployment.join(*names)
    deployment.start_broker(mosquitto)
    deployment.start_sites(*names)
    Path("job.toml").write_text('[task]\nkind = "logistic"\ntarget = "disease"\n')
    fedq("aggregator", "run", "fed", "job.toml", "--out", "out")

    summary = json.loads(Path("out/summary.json").read_text())
    assert sorted(summary["epsilon"]) == names
    assert all(1 < spent <= 3 for spent in summary["epsilon"].values())
    deployment.until(lambda: deployment.status("hungary")["job"]["state"] == "finished")
    at_site = deployment.status("hungary")
    assert at_site["epsilon"] == pytest.approx(summary["epsilon"]["hungary"], rel=0.05)
    audit = [json.loads(line) for line in Path("hungary/audit.jsonl").read_text().splitlines()]
    assert sum(line["left"] == "masked update" for line in audit) >= summary["updates"]["hungary"]

    table = real_data / "heart" / "cleveland.csv"
    said = [line.split(",")[0] for line in fedq("predict", "out", table).stdout.splitlines()[1:]]
    truth = [line.split(",")[-1] for line in table.read_text().splitlines()[1:]]
    assert sum(a == b for a, b in zip(said, truth, strict=True)) / len(truth) > 0.65


def test_jobs_wait_are_refused_stop_resume_and_follow_each_other(trio):
    trio.edit("c/site.toml", '# kinds = ["logistic", "gwas"]', 'kinds = ["logistic"]')
    sites = trio.start_sites("a", "b", "c")
    trio.start_job("refused").says("Too few sites")
    sites["c"].says("outside this site's policy. Its kind, custom, is not in policy.kinds")
    with pytest.raises(FedqError, match="outside this site's policy"):
        trio.fedq("site", "approve", "c", "--yes")

    trio.edit("c/site.toml", 'kinds = ["logistic"]', "kinds = 3")
    sites["c"].says("paused until the settings are put right")
    trio.edit("c/site.toml", "kinds = 3", "")
    job = trio.start_job(updates=30)
    trio.explains("fed", "to run `fedq site approve`: a, b, c")
    trio.explains("a", "It trains without differential privacy")
    with pytest.raises(FedqError, match="not approved"):
        trio.fedq("site", "approve", "a", answer="n\n")
    with pytest.raises(FedqError, match="Another job is running"):
        trio.fedq("aggregator", "run", "fed", "out.toml", "--out", "other")
    assert not trio.landed()
    assert not Path("a/audit.jsonl").read_text()

    Path("hold").touch()  # So that the job cannot end before it is stopped.
    trio.approve("b", "c")
    assert "groups are open" in trio.fedq("site", "approve", "a", answer="y\n")
    trio.until(trio.landed)
    job.process.send_signal(signal.SIGINT)
    job.ends(130)
    assert 0 < len(trio.landed()) < 30
    trio.explains("fed", "The job is stopped")
    assert "offline" not in trio.fedq("status", "fed", "--once")
    Path("hold").unlink()
    trio.start_job(updates=30).ends()
    assert len(trio.landed()) == 30

    trio.fedq("aggregator", "export", "out", "--version", 3)
    assert "3" in trio.fedq("aggregator", "export", "out").split()
    assert load_file("out/version-3/model.safetensors")["w"] == pytest.approx(0.875, abs=1e-5)
    with pytest.raises(FedqError, match="Version 4 was not kept"):
        trio.fedq("aggregator", "export", "out", "--version", 4)

    following = trio.start_job("next")
    trio.explains("fed", "to run `fedq site approve`: a, b, c")  # An approval is for one job.
    trio.approve("a", "b", "c")
    following.ends()
    sites["a"].process.terminate()
    sites["a"].ends()


def test_a_job_outlives_a_new_site_a_renewal_and_a_removal(trio):
    sites, job = trio.start_sites("a", "b", "c"), trio.start_job(updates=ENDLESS)
    trio.approve("a", "b", "c")
    trio.lands_more()
    identity = trio.status()["job"]["id"]

    trio.enroll("d")
    trio.join("d")
    sites |= trio.start_sites("d")
    trio.approve("d")
    with pytest.raises(FedqError, match="not accepted"):
        trio.fedq("site", "join", "a", "fed/invitations/a.json", answer="n\n")
    trio.until(lambda: trio.status()["sites"].get("d", {}).get("activity") == "ready")
    trio.lands_more()
    assert not any("d" in group for group in trio.landed())  # Nobody has consented to d.

    trio.fedq("remove", "fed", "c")
    trio.explains("fed", "give its newest invitation to `fedq site join`")
    sites["c"].tether.kill()
    trio.start("site", "run", "c").says("This site was removed from the federation")
    trio.fedq("renew", "fed")
    trio.join("a", "b", "d")
    trio.lands_more(lambda group: group == ["a", "b", "d"])
    assert trio.status()["job"]["id"] == identity
    assert "Traceback" not in "".join(service.log for service in (job, *sites.values()))


def test_a_second_copy_of_a_site_is_refused(trio):
    shutil.copytree("a", "copy")
    sites, _ = trio.start_sites("a", "b", "c"), trio.start_job(updates=ENDLESS)
    trio.approve("a", "b", "c")
    trio.lands_more()
    trio.until(lambda: trio.status("a")["connected"])
    assert "the running service is connected" in trio.fedq("check", "a")
    same_folder = trio.start("site", "run", "a")
    same_folder.ends(1)
    assert "Another fedq process is using" in same_folder.log

    copy = trio.start("site", "run", "copy")
    copy.ends(1)
    assert "A second copy" in copy.log
    trio.lands_more()
    assert sites["a"].process.poll() is None


async def publish(party, topic, payloads):
    async with party.endpoint().client("test") as client:
        for payload in payloads:
            await client.publish(topic, payload, timeout=60)


def test_a_newer_wire_version_is_refused_and_named(trio):
    name, packet = trio.fed.register().roster.federation, bytes([WIRE_VERSION + 1]) + bytes(99)
    job = trio.start_job()
    trio.until(lambda: trio.status().get("connected"))
    asyncio.run(publish(trio.site("a"), topics.uplink(name, "a"), [packet]))
    trio.explains("fed", "newer wire version were refused. Upgrade fedq")
    job.says("newer_wire_version_upgrade_fedq")


@pytest.mark.parametrize("seconds", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_junk_and_floods_stop_nobody_and_memory_stays_bounded(trio, seconds):
    trio.enroll("noisy")
    trio.join("a", "b", "c", "noisy")
    trio.start_sites("a", "b", "c")
    job = trio.start_job(updates=ENDLESS, timing={"wait_s": 0.5})
    trio.approve("a", "b", "c")
    trio.lands_more()
    aggregator = psutil.Process(job.process.pid)
    topic = topics.uplink(trio.fed.register().roster.federation, "noisy")
    memory, sent = [aggregator.memory_info().rss], []

    def flood(size):
        """For at least `seconds`, and until two groups have landed in spite of it."""
        junk, wanted = bytes([WIRE_VERSION]) + os.urandom(size), len(trio.landed()) + 2
        began = time.monotonic()
        while time.monotonic() - began < seconds or len(trio.landed()) < wanted:
            assert time.monotonic() - began < seconds + 60, trio.status()["why"]
            yield from [junk] * 200
            sent.append(200 * size)
            memory.append(aggregator.memory_info().rss)

    for size in (60, 500_000):
        asyncio.run(publish(trio.site("noisy"), topic, flood(size)))
    print(f"sent {sum(sent) >> 20} MiB; memory grew by {max(memory) - memory[0] >> 20} MiB")
    assert max(memory) - memory[0] < 64 << 20 < sum(sent)
    assert trio.status()["dropped"]["forged"] > 100
    assert job.process.poll() is None
