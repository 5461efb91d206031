import asyncio
import gc
import json
import subprocess
import time
import warnings

import psutil
import pytest
from safetensors.numpy import load_file

from fedq.runtime.exports import read_log
from support.broker import broker, each_broker  # noqa: F401
from support.command import FEDQ

JOB = """
[task]
kind = "custom"
[training]
updates = {updates}
[privacy]
dp = false
[groups]
mode = "pods"
[timing]
silence_s = 4
"""
# Each update adds to the model, so a group that is lost or applied twice shows in the result.
TRAINER = """
import time
import numpy as np

class Adder:
    def __init__(self, path):
        samples, value = path.read_text().split()
        self.samples, self.value = int(samples), float(value)
        self.limit = path.with_name("limit")

    def initial(self):
        return {{"w": np.zeros({size}, np.float32)}}

    def fit(self, weights):
        while weights["w"][0] > 0.435 * (float(self.limit.read_text()) - 0.5):
            time.sleep(0.01)
        return {{"w": weights["w"] + np.float32(self.value)}}
"""
SITES = {"a": "500 0.42", "b": "300 0.55", "c": "200 0.30"}


class Trial:
    """A job of three sites, which cannot get past the version that `allow` last named."""

    def __init__(self, folder, updates, size=5000):
        self.folder, self.out, self.updates = folder, folder / "out", updates
        self.job, self.trainer = folder / "job.toml", f"{folder}/adder.py:Adder"
        self.job.write_text(JOB.format(updates=updates))
        (folder / "adder.py").write_text(TRAINER.format(size=size))
        self.data = {name: folder / f"{name}.txt" for name in SITES}
        for name, path in self.data.items():
            path.write_text(SITES[name])
        self.allow(0)
        self.processes, self._kept = [], b""

    def spawn(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([FEDQ, *map(str, arguments)], **pipes, **options))
        return self.processes[-1]

    def run(self, *more, **options):
        sites = (f"--site={name}={path}" for name, path in self.data.items())
        given = "--trainer", self.trainer, "--out", self.out
        return self.spawn("run", self.job, *sites, *given, *more, **options)

    def allow(self, version):
        (self.folder / "draft").write_text(str(version))
        (self.folder / "draft").replace(self.folder / "limit")

    def reach(self, version, then=0):
        """Returns with `then` more groups under way."""
        self.allow(version + then)
        self.until(lambda: self.ledger().count(b"\n") >= version)

    def until(self, condition, limit_s=120):
        deadline = time.monotonic() + limit_s
        while not condition():
            assert time.monotonic() < deadline, self.status()
            time.sleep(0.005)

    def ledger(self):
        """Each look also checks that every line that was ever seen is still there."""
        path = self.out / "ledger.jsonl"
        found = path.read_bytes() if path.exists() else b""
        assert found.startswith(self._kept)
        self._kept = found[: found.rfind(b"\n") + 1]
        return self._kept

    def status(self, party="aggregator"):
        folder = self.out if party == "aggregator" else self.out / "parties" / party
        path = folder / "status.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def ends(self, process, *, ok=True):
        errors = process.communicate(timeout=120)[1]
        assert (process.returncode == 0) == ok, errors
        assert "Traceback" not in errors, errors
        return errors

    def finish(self, process):
        self.allow(self.updates)
        errors = self.ends(process)
        self.ledger()
        versions = [line["version"] for line in read_log(self.out / "ledger.jsonl")]
        assert versions == list(range(1, self.updates + 1))
        model = load_file(self.out / "model.safetensors")["w"]
        assert abs(model - 0.435 * self.updates).max() < 1e-3
        return errors


@pytest.fixture
def trial(tmp_path):
    made = []
    yield lambda *arguments, **named: made.append(Trial(tmp_path, *arguments, **named)) or made[-1]
    for process in (process for each in made for process in each.processes):
        process.kill()
        process.communicate()


@pytest.fixture
async def tidy():
    """Fails a test that leaves a task, or anything for asyncio or the collector to complain of."""
    complaints = []
    asyncio.get_running_loop().set_exception_handler(lambda _, found: complaints.append(found))
    gc.collect()
    gc.freeze()  # Or each later collection would go through all of pytest.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ResourceWarning)
        yield
        await asyncio.sleep(0.05)
        gc.collect()
    assert complaints == []
    assert [str(each.message) for each in warned] == []
    assert len(asyncio.all_tasks()) == 1


@pytest.fixture
def sockets_to():
    """Counts this process's open sockets to a port. The collector may not close any for it."""
    gc.disable()
    yield lambda port: sum(each.raddr[1:] == (port,) for each in psutil.Process().net_connections())
    gc.enable()
