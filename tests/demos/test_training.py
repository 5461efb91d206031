import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from fedq import FedqError
from fedq.provisioning.files import exclusively
from fedq.runtime.exports import read_log
from fedq_scenarios.demos.folder import start_afresh
from support.command import FEDQ, fedq

MANUAL = (Path(__file__).parents[2] / "docs" / "demos.md").read_text("utf-8")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The manual's first example, without Mosquitto, over what an earlier demo left."""
    here = tmp_path_factory.mktemp("demo")
    out = here / "fedq-demo"
    start_afresh(out)
    (out / "state").mkdir()
    for name in "state/state.db", "ledger.jsonl", "model.safetensors", "notes.txt":
        (out / name).write_text("earlier\n")
    commands = re.search(r"```sh\n(.*?)```", MANUAL, re.S)[1].splitlines()
    environment = {**os.environ, "FEDQ_BROKER": "embedded"}
    first, *_ = (fedq(*shlex.split(c, True)[1:], cwd=here, env=environment) for c in commands)
    return first.stdout, out


def test_it_shows_each_group_that_landed(demo):
    shown, out = demo
    header = re.search(r" +time +version.*", shown)[0]
    columns = {site[0]: slice(*site.span()) for site in list(re.finditer(r"\w+", header))[2:]}
    lines = [line for line in shown.splitlines() if "●" in line]
    groups = [sorted(site for site, at in columns.items() if "●" in line[at]) for line in lines]
    assert groups == [line["sites"] for line in read_log(out / "ledger.jsonl")]
    assert len(groups) > 10 and min(map(len, groups)) >= 3


def test_it_suits_a_pipe(demo):
    assert "\x1b" not in demo[0]
    assert max(map(len, demo[0].splitlines())) <= 80


def test_a_site_drops_out_and_lands_again(demo):
    timeline, ledger = (read_log(demo[1] / f"{name}.jsonl") for name in ("timeline", "ledger"))
    gone_s, back_s = [
        line["time_s"]
        for line in timeline
        if line.get("site") == "island" and line["event"] in ("online", "offline")
    ][1:3]
    assert any(gone_s < line["time_s"] < back_s for line in ledger)
    assert any(line["time_s"] > back_s and "island" in line["sites"] for line in ledger)


def test_the_private_model_beats_the_sites_own_and_nears_the_pooled(demo):
    shown, out = demo
    means = {
        row[1]: float(row[2]) for row in re.finditer(r"^  (\w+(?: \w+)?) .* (0\.\d+)$", shown, re.M)
    }
    federated, pooled = means.pop("federated"), means.pop("all pooled")
    assert len(means) == 6 and federated > sum(means.values()) / 6 + 0.01
    assert federated > pooled - 0.03
    spent = json.loads((out / "summary.json").read_text())["epsilon"].values()
    assert 0 < min(spent) <= max(spent) <= 3 and f"ε = {max(spent):.2f}" in shown


def test_it_leaves_a_report_and_spares_other_files(demo):
    assert "All sites&#x27; data" in (demo[1] / "report.html").read_text("utf-8")
    assert (demo[1] / "notes.txt").read_text() == "earlier\n"


def test_a_folder_that_no_demo_made_is_refused(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    assert "no demo wrote" in fedq("demo", "gwas", "--out", tmp_path, ok=False).stderr
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_a_running_demo_is_not_cleared(tmp_path):
    start_afresh(tmp_path)
    with exclusively(tmp_path), pytest.raises(FedqError, match="Another fedq"):
        start_afresh(tmp_path)


def test_out_before_a_demos_name_is_not_ignored(tmp_path):
    assert "after the demo's name" in fedq("demo", "--out", tmp_path, "gwas", ok=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopped_it_leaves_no_process_and_runs_again(tmp_path, how):
    with subprocess.Popen([FEDQ, "demo", "--out", tmp_path], stdout=subprocess.PIPE) as running:
        next(line for line in running.stdout if b"is killed" in line)
        children = psutil.Process(running.pid).children(recursive=True)
        running.send_signal(how)
    _, left = psutil.wait_procs(children, timeout=10)
    assert len(children) > 6
    assert not [child for child in left if child.status() != psutil.STATUS_ZOMBIE]
    assert "federated" in fedq("demo", "--out", tmp_path).stdout
