"""The path past one broker: a cluster of RabbitMQ, which loses a node during a job."""

import os
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from fedq.job import parse_job
from fedq.runtime.exports import read_log
from fedq_broker.local import free_port
from fedq_broker.tether import Tether
from fedq_scenarios.live.proxy import proxies
from fedq_scenarios.local.federation import LocalFederation
from fedq_scenarios.local.workspace import Plan
from support.command import fedq

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
NODES = [f"node{number}@localhost" for number in range(3)]
CONFIG = """
listeners.tcp = none
mqtt.listeners.tcp.1 = 127.0.0.1:{port}
distribution.listener.interface = 127.0.0.1
log.console = true
cluster_formation.peer_discovery_backend = classic_config
""" + "".join(
    f"cluster_formation.classic_config.nodes.{n} = {name}\n" for n, name in enumerate(NODES)
)
# For every Erlang that is started, the short-lived ones too.
ERL_FLAGS = "+S 1:1 +sbwt none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"


def listeners(*tethers):
    found = set()
    for tether in tethers:
        with suppress(psutil.NoSuchProcess):
            first = psutil.Process(tether.process.pid)
            for process in first, *first.children(recursive=True):
                found |= {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
    assert {address.ip for address in found} <= {"127.0.0.1", "::1"}
    return {address.port for address in found}


@pytest.fixture
def cluster(tmp_path):
    """Yields each node's MQTT port and process."""
    if not (server := shutil.which("rabbitmq-server")):
        pytest.skip("rabbitmq-server is not on the PATH")
    epmd_port, nodes = free_port(), {}
    (tmp_path / "plugins").write_text("[rabbitmq_mqtt].")
    (tmp_path / ".erlang.cookie").write_text(secrets.token_hex(16))
    (tmp_path / ".erlang.cookie").chmod(0o400)
    shared = os.environ | {
        "HOME": str(tmp_path),
        "ERL_FLAGS": ERL_FLAGS,
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(epmd_port),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(tmp_path / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(tmp_path / "mnesia"),
        "RABBITMQ_LOG_BASE": str(tmp_path),
    }
    with ExitStack() as stack:
        stack.callback((epmd := Tether([shutil.which("epmd")], env=shared)).kill)
        for name in NODES:
            port, config, log = free_port(), tmp_path / f"{name}.conf", tmp_path / f"{name}.out"
            config.write_text(CONFIG.format(port=port))
            own = {"NODENAME": name, "CONFIG_FILE": str(config)}
            # Named from the start, or it would first try out a port on every interface.
            own["SERVER_ADDITIONAL_ERL_ARGS"] = f"-sname {name}"
            env = shared | {f"RABBITMQ_{key}": value for key, value in own.items()}
            with log.open("wb") as file:
                nodes[port] = Tether([server], env=env, stdout=file, stderr=subprocess.STDOUT)
            stack.callback(nodes[port].kill)
        while not nodes.keys() <= listeners(epmd, *nodes.values()):
            assert all(node.process.poll() is None for node in nodes.values()), log.read_text()
            time.sleep(0.2)
        yield nodes


def test_the_main_job_outlives_a_node(cluster, real_data, tmp_path):
    sites = {path.stem: path for path in sorted((real_data / "heart").glob("*.csv"))}
    job = {
        "task": {"kind": "logistic", "target": "disease"},
        "privacy": {"dp": False},
        "groups": {"mode": "open"},
    }
    out, (doomed, *others) = tmp_path / "out", cluster
    federation = LocalFederation(
        Plan(parse_job(job), sites), out, broker=f"mqtt://127.0.0.1:{doomed}"
    )
    with federation, proxies(doomed) as make_proxy:
        # These stand in for a load balancer. The aggregator and one site start on the doomed node.
        links = {name: make_proxy() for name in ("aggregator", *sites)}
        for name, port in zip(list(sites)[1:], (*others, others[0]), strict=True):
            links[name].broker_port = port
        federation.urls = {name: link.url for name, link in links.items()}
        federation.start()
        while len(before := landed(out)) < 10 or not all(
            federation.status()["sites"][n]["landed"] for n in sites
        ):
            assert federation.poll(0.01) is None
        cluster[doomed].kill()
        killed_s = time.monotonic()
        at_kill = len(landed(out))
        for link in links.values():
            link.broker_port = others[1] if link.broker_port == doomed else link.broker_port
        while len(landed(out)) <= at_kill + 1:
            assert federation.poll(0.01) is None
        print(f"Groups landed again {time.monotonic() - killed_s:.1f} s after the node was lost.")
        summary = federation.wait()
    ledger = landed(out)
    assert summary["state"] == "done"
    assert ledger[: len(before)] == before
    assert [line["version"] for line in ledger] == list(range(1, summary["version"] + 1))
    assert {name for line in ledger[at_kill + 1 :] for name in line["sites"]} == sites.keys()
    assert accuracy(out, sites["cleveland"]) > 0.75


def landed(out):
    return read_log(out / "ledger.jsonl") if (out / "ledger.jsonl").exists() else []


def accuracy(out, table):
    said = [line.split(",")[0] for line in fedq("predict", out, table).stdout.splitlines()[1:]]
    truth = [line.split(",")[-1] for line in table.read_text().splitlines()[1:]]
    return sum(a == b for a, b in zip(said, truth, strict=True)) / len(truth)
