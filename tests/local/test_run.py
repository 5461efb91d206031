"""`fedq run` and `fedq.run`, with real processes."""

import asyncio
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tomli_w
from safetensors.numpy import load_file

from fedq import run
from fedq.errors import FedqError
from fedq.job import parse_job
from fedq_broker.local import KINDS, free_port
from fedq_scenarios.local.federation import LocalFederation, shared_imports
from fedq_scenarios.local.workspace import Plan
from support.broker import broker  # noqa: F401
from support.command import FEDQ, fedq

TRAINER = """
import json, os, time
from pathlib import Path
import numpy as np

def state_of(site):
    status = Path("out/status.json")
    return status.exists() and json.loads(status.read_text())["sites"][site]["state"]

class Puller:
    '''Moves `pull` of the way to its `value`.'''

    def __init__(self, path):
        self.told = json.loads(path.read_text())
        self.samples, self.fits = self.told.get("samples", 100), 0

    def initial(self):
        return {"w": np.zeros(self.told.get("size", 2))}

    def fit(self, weights):
        self.fits += 1
        if self.fits == self.told.get("raises_at"):
            raise ZeroDivisionError
        if self.told.get("crashes"):
            os._exit(7)
        while self.fits == self.told.get("held_at") and Path("hold").exists():
            time.sleep(0.02)
        for site, state in self.told.get("awaits", {}).items():
            while state_of(site) != state:
                time.sleep(0.02)
        print("fitting")
        time.sleep(self.told.get("sleep", 0))
        step = self.told.get("pull", 1) * (self.told.get("value", 1) - weights["w"])
        return {"w": weights["w"] + step}
"""
THREE = {
    "a": {"samples": 500, "value": 0.42},
    "b": {"samples": 300, "value": 0.55},
    "c": {"samples": 200, "value": 0.30},
}
ENDLESS = 100_000


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_trainer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("puller.py").write_text(TRAINER)


def job(updates):
    return {
        "task": {"kind": "custom"},
        "training": {"updates": updates},
        "privacy": {"dp": False},
        "groups": {"mode": "open"},
    }


def data(sites):
    for name, told in sites.items():
        Path(f"{name}.json").write_text(json.dumps(told))
    return {name: Path(f"{name}.json") for name in sites}


def command(sites, updates=1):
    Path("job.toml").write_text(tomli_w.dumps(job(updates)))
    named = [f"--site={name}={path}" for name, path in data(sites).items()]
    return ["run", "job.toml", *named, "--out", "out", "--trainer", "puller.py:Puller"]


def model(out="out"):
    return load_file(f"{out}/model.safetensors")["w"][0]


def landed():
    ledger = Path("out/ledger.jsonl")
    return ledger.read_text().split("\n")[:-1] if ledger.exists() else []


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", KINDS)
def test_one_update_each_gives_the_weighted_mean_on_either_broker(kind, monkeypatch, request):
    if kind == "mosquitto":
        request.getfixturevalue("mosquitto")
    monkeypatch.setenv("FEDQ_BROKER", kind)
    done = fedq(*command(THREE))
    assert model() == pytest.approx(0.435, abs=1e-6)
    assert done.stdout == "Wrote out/model.safetensors: version 1, from 3 updates (a 1, b 1, c 1)\n"
    assert "fitting" in done.stderr


def test_versions_in_a_row_equal_plain_fedavg_on_a_given_broker(broker, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # The processes' lines must stay whole.
    pulls = {"a": 0.3, "b": 0.9, "c": 0.6}
    sites = {name: told | {"pull": pulls[name]} for name, told in THREE.items()}
    done = fedq(*command(sites, updates=5), "--broker", broker.url, "--json-logs")
    expected = 0.0
    for version in range(1, 6):
        trained = [expected + s["pull"] * (s["value"] - expected) for s in sites.values()]
        expected = np.average(trained, weights=[s["samples"] for s in sites.values()])
        if version in (2, 4):
            fedq("aggregator", "export", "out", "--version", version)
            assert model(f"out/version-{version}") == pytest.approx(expected, abs=1e-6)
    assert model() == pytest.approx(expected, abs=1e-6)
    logs = [json.loads(line) for line in done.stderr.splitlines() if line != "fitting"]
    assert {line.get("party") for line in logs} >= {"a", "b", "c", "aggregator"}


def test_slow_sites_land_fewer_updates_and_keep_their_weight():
    fast = {f"fast{i}": {"value": 0, "sleep": 0.05} for i in range(3)}
    slow = {f"slow{i}": {"value": 1, "sleep": 0.5} for i in range(3)}
    fedq(*command(fast | slow, updates=100))
    updates = json.loads(Path("out/summary.json").read_text())["updates"]
    assert sum(map(updates.get, fast)) > 2 * sum(map(updates.get, slow))
    # By updates alone it would be under 1/3.
    assert model() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_running_and_it_resumes(how):
    arguments = command({name: {"held_at": 4} for name in "abc"}, updates=12)
    Path("hold").touch()
    with subprocess.Popen([FEDQ, *arguments], stderr=subprocess.PIPE, text=True) as process:
        until(landed)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        said = process.stderr.read()
    assert len(family) >= 5
    assert "Traceback" not in said
    assert how == signal.SIGKILL or not any(each.is_running() for each in family)
    until(lambda: all(map(is_gone, family)))
    before = landed()
    assert len(before) < 12
    Path("hold").unlink()
    fedq(*arguments)
    assert (landed()[: len(before)], len(landed())) == (before, 12)


def test_another_run_in_the_same_folder_is_refused_and_loses_nothing():
    def again(tables=job(1), sites=THREE, out="out"):  # noqa: B008
        return run(tables, data(sites), out, trainer="puller.py:Puller")

    first = again()
    with pytest.raises(FedqError, match="a different job"):
        again(job(2))
    with pytest.raises(FedqError, match="other sites: a, b, c"):
        again(sites=THREE | {"d": {}})
    with pytest.raises(FedqError, match="the data of site b is not the same"):
        again(sites=THREE | {"b": {"value": 9}})
    assert again()["model_sha256"] == first["model_sha256"]
    Path("mine/parties/a").mkdir(parents=True)
    with pytest.raises(FedqError, match="no `fedq run` made it"):
        again(out="mine")
    Path("summary.json").write_text("mine")
    with pytest.raises(FedqError, match="no `fedq run` made it"):
        again(out=".")


def test_a_site_that_cannot_join_ends_the_run_and_a_corrected_one_takes_its_place():
    children = psutil.Process().children(recursive=True)
    sites = THREE | {"odd": {"size": 3}}
    with pytest.raises(FedqError, match=r"(?s)Site odd: .*`w`"):
        run(job(ENDLESS), data(sites), "out", trainer="puller.py:Puller")
    assert psutil.Process().children(recursive=True) == children

    arguments = command(THREE | {"d": {}}, updates=ENDLESS)
    Path("d.json").write_text("not JSON")
    assert "Site d: " in fedq(*arguments, ok=False).stderr
    fedq(*command(THREE))
    assert model() == pytest.approx(0.435, abs=1e-6)


def test_a_fault_that_all_sites_share_is_told_only_at_the_end():
    arguments = command(THREE)
    for name in THREE:
        Path(f"{name}.json").write_text("not JSON")
    said = fedq(*arguments, ok=False).stderr
    assert "site failed" not in said and "Too few sites" not in said
    assert "Building the trainer raised" not in said.partition("error: Site")[0]


def test_the_others_finish_without_sites_that_fail_in_training():
    steady = {name: {"awaits": {"d": "failed", "e": "left"}} for name in "abc"}
    done = fedq(*command(steady | {"d": {"raises_at": 1}, "e": {"crashes": True}}, updates=4))
    assert "Site d failed before the end." in done.stdout
    assert "ZeroDivisionError" in done.stdout
    assert "Site e left before the end. Its process died 4 times" in done.stdout


def test_the_run_fails_if_too_few_are_left_and_resumes_once_mended():
    said = fedq(*command(THREE | {"c": {"raises_at": 2}}, updates=5), ok=False).stderr
    error = said[said.index("error: Site c: ") :]
    assert "ZeroDivisionError" in error
    assert "Too few sites" in error
    first = landed()
    fedq(*command(THREE, updates=5))
    assert (landed()[:1], len(landed())) == (first, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sites": {"a": ".", "b": "."}}, "there are 2 sites"),
        ({"sites": {"a": ".", "b": ".", "c": "gone"}}, "data of site c: .*gone does not exist"),
        ({"sites": {"a": ".", "b": ".", "../c": "."}}, "cannot be a site's name"),
        ({"sites": ["a", "b", "c"]}, "must name each site"),
        ({"trainer": None}, "needs a trainer"),
        ({"trainer": lambda path: None}, "top level of a file"),
        ({"broker": "mqtt://broker.example.org"}, "has no TLS"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(change, message):
    arguments = {"sites": data(THREE), "trainer": "puller.py:Puller"} | change
    with pytest.raises(FedqError, match=message):
        run(job(1), out="out", **arguments)
    assert not Path("out").exists()


def test_a_broker_that_is_not_there_is_an_error():
    address = f"mqtt://127.0.0.1:{free_port()}"
    assert "cannot be reached" in fedq(*command(THREE), "--broker", address, ok=False).stderr


async def test_python_runs_it_inside_an_event_loop_and_from_an_earlier_model(monkeypatch):
    assert asyncio.get_running_loop()
    spec = importlib.util.spec_from_file_location("puller", Path("puller.py").absolute())
    monkeypatch.setitem(sys.modules, "puller", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    sites = data({name: {"pull": 0.5} for name in "abc"})
    assert run(job(1), sites, "first", trainer=module.Puller)["version"] == 1
    run(job(1), sites, "out", trainer=module.Puller, earlier_model="first/model.safetensors")
    assert model() == pytest.approx(0.75, abs=1e-6)


def test_a_script_needs_no_main_guard():
    sites = {name: str(path) for name, path in data(THREE).items()}
    Path("script.py").write_text(
        "from fedq import run\n"
        f"print(run({job(1)}, {sites}, 'out', trainer='puller.py:Puller')['version'])\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "1\n"


def test_no_process_is_forked_after_polars_has_started_its_threads():
    private = parse_job({"task": {"kind": "custom"}})
    imports = ", ".join(["sys", "fedq_scenarios.live.child", *shared_imports(private, [])])
    subprocess.check_call(
        [sys.executable, "-c", f"import {imports}; exit('polars' in sys.modules)"]
    )


def test_each_party_can_be_killed_and_started_again():
    sites = data({name: {"sleep": 0.02} for name in "abc"})
    plan = Plan(parse_job(job(ENDLESS)), sites, "puller.py:Puller")

    def carries_on():
        before = len(landed())
        until(lambda: federation.poll() or len(landed()) > before + 1)

    with LocalFederation(plan, Path("out")) as federation:
        with pytest.raises(FedqError, match="Another fedq is using"):
            LocalFederation(plan, Path("out")).__enter__()
        federation.start()
        carries_on()
        assert len(set(federation.pids.values())) == 5
        for party in ("a", "aggregator", "broker"):
            pid = federation.pids[party]
            federation.kill(party)
            assert not psutil.pid_exists(pid)
            federation.start(party)
            carries_on()
        os.kill(federation.pids["b"], signal.SIGKILL)  # Unasked, so it is started again.
        carries_on()
