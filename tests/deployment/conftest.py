"""A deployment on loopback. Services are real processes; set-up commands run in this one."""

import json
import time
from contextlib import ExitStack

import pytest
import tomli_w
from typer.testing import CliRunner

from fedq.cli import build_app
from fedq.provisioning.federation import FederationFolder
from fedq_broker.local import free_port, launch
from fedq_broker.tether import Tether
from fedq_sites.folder import SiteFolder
from support.command import FEDQ

TRAINER = """
import os, time
import numpy as np

class Stepper:
    samples = 100
    def __init__(self, path): pass
    def initial(self): return {"w": np.zeros(50_000, np.float32)}
    def fit(self, weights):
        time.sleep(0.05)
        while weights["w"][0] > 0.9 and os.path.exists("hold"):
            time.sleep(0.05)
        return {"w": weights["w"] / 2 + 0.5}
"""


class Service:
    def __init__(self, arguments, log):
        self._log = log
        with log.open("w") as file:
            self.tether = Tether([FEDQ, *map(str, arguments)], stdout=file, stderr=file)
        self.process = self.tether.process

    @property
    def log(self):
        return self._log.read_text()

    def says(self, text):
        Deployment.until(lambda: text in self.log, lambda: self.log)

    def ends(self, code=0):
        assert self.process.wait(120) == code, self.log
        assert "Traceback" not in self.log, self.log


class Deployment:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._services = folder, stack, 0
        self.fed = FederationFolder(folder / "fed")
        self.port = free_port()
        self.url = f"mqtts://127.0.0.1:{self.port}"
        (folder / "trainer.py").write_text(TRAINER)

    def fedq(self, *arguments, answer=None):
        """Its stdout. A user's mistake is raised."""
        words = [str(each) for each in arguments]
        done = CliRunner().invoke(build_app(), words, input=answer, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    def provision(self, *names, options=()):
        self.fedq("init", "fed", "--broker", self.url, *options)
        self.enroll(*names)
        self.join(*names)
        return self

    def enroll(self, *names):
        for name in names:
            own = "--data", ".", "--trainer", "trainer.py:Stepper"
            self.fedq("site", "init", name, "--name", name, *own)
        return self.fedq("enroll", "fed", *(f"{name}/card.json" for name in names))

    def join(self, *names):
        for name in names:
            self.fedq("site", "join", name, f"fed/invitations/{name}.json", "--yes")

    def site(self, name):
        return SiteFolder(self.folder / name)

    def edit(self, path, old, new):
        text = (self.folder / path).read_text()
        assert old in text
        (self.folder / path).write_text(text.replace(old, new))

    def start_broker(self, mosquitto, config="fed/broker/mosquitto.conf"):
        tether = launch([mosquitto, "-c", config], self.folder / "broker.log")
        self._stack.callback(tether.kill)
        return tether.process

    def start(self, *arguments):
        self._services += 1
        service = Service(arguments, self.folder / f"service-{self._services}.log")
        self._stack.callback(service.tether.kill)
        return service

    def start_sites(self, *names):
        return {name: self.start("site", "run", name) for name in names}

    def start_job(self, out="out", updates=3, **tables):
        job = {
            "task": {"kind": "custom"},
            "training": {"updates": updates},
            "privacy": {"dp": False},
            "groups": {"mode": "open"},
        }
        (self.folder / f"{out}.toml").write_text(tomli_w.dumps(job | tables))
        return self.start("aggregator", "run", "fed", f"{out}.toml", "--out", out)

    def approve(self, *names, options=()):
        for name in names:
            self.explains(name, "The job waits")
            self.fedq("site", "approve", name, "--yes", *options)

    def status(self, folder="fed"):
        return json.loads(self.fedq("status", folder, "--json"))

    def explains(self, folder, text):
        def why():
            return " ".join(self.status(folder)["why"])

        self.until(lambda: text in why(), why)

    def landed(self, out="out"):
        """The sites of each group that has landed."""
        ledger = self.folder / out / "ledger.jsonl"
        lines = ledger.read_text().split("\n")[:-1] if ledger.exists() else []
        return [json.loads(line)["sites"] for line in lines]

    def lands_more(self, having=lambda sites: True):
        before = len(self.landed())
        self.until(lambda: any(map(having, self.landed()[before:])), lambda: self.status()["why"])

    @staticmethod
    def until(condition, explain=str):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, explain()
            time.sleep(0.2)


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield Deployment(tmp_path, stack)


@pytest.fixture
def trio(deployment, mosquitto):
    """Sites a, b and c have joined, and Mosquitto runs on the generated file."""
    deployment.provision("a", "b", "c")
    deployment.broker = deployment.start_broker(mosquitto)
    return deployment
