"""The commands of the manual's pages, run exactly as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedq_broker.local import free_port
from fedq_broker.tether import Tether

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text(), re.M | re.S)
    assert found
    return "".join(found)


@pytest.fixture(autouse=True)
def _tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin")
    random = np.random.default_rng(0)
    for name in ("north", "south", "east", "west"):
        x = random.normal(size=(300, 2))
        table = np.column_stack([x, x[:, 0] + random.normal(size=300) > 0])
        np.savetxt(f"{name}.csv", table, "%g", ",", header="age,weight,disease", comments="")


def shell(script):
    """Every question is answered with yes. What it leaves in the background is then ended."""
    Path("guide.sh").write_text(script)
    with Path("guide.log").open("w") as log:
        tether = Tether(["sh", "-c", "yes | bash -eu guide.sh"], stdout=log, stderr=log)
    try:
        code = tether.process.wait(240)
    finally:
        tether.kill()
    said = Path("guide.log").read_text()
    assert code == 0 and "Traceback" not in said, said
    return said


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def test_the_deployment_guide(mosquitto, monkeypatch):
    monkeypatch.setenv("BROKER", f"mqtts://localhost:{free_port()}")
    said = shell(blocks("deployment.md", "sh"))
    assert max(summary("results")["epsilon"].values()) <= 3
    assert summary("exact")["updates"] == {"east": 10, "north": 10, "south": 10}
    assert Path("earlier/model.safetensors").exists()
    assert "The running broker has taken up the change" in said
    assert "west is on roster 3" in said


def test_the_page_on_running_on_one_machine():
    shell(blocks("running.md", "sh"))
    subprocess.run([sys.executable, "-c", blocks("running.md", "python")], check=True)
    assert summary("results")["state"] == summary("from-python")["state"] == "done"
