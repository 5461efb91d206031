"""What a release stored, every later one opens.

stored-N.tar.gz holds two `fedq run` folders of state version N, killed in mid-job, with their
generated tables and throwaway keys. Never remake one: for a new version, run this file to add one.
"""

import json
import subprocess
import tarfile
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from fedq.runtime.store import STATE_VERSION, Store
from support.command import FEDQ, fedq

ARCHIVES = Path(__file__).parent
SITES = "north", "south", "east"
TASK = '[task]\nkind = "logistic"\ntarget = "disease"\n[training]\nupdates = 60\n'
JOBS = {"private": TASK, "exact": TASK + '[privacy]\ndp = false\n[groups]\nmode = "open"\n'}


def command(job):
    return ["run", f"{job}.toml", *(f"--site={n}={n}.csv" for n in SITES), "--out", job]


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("version", range(1, STATE_VERSION + 1))
def test_a_stored_run_resumes_whole(tmp_path, version, job):
    subprocess.run(
        ["tar", "-xzf", ARCHIVES / f"stored-{version}.tar.gz", "-C", tmp_path], check=True
    )
    before = (tmp_path / job / "ledger.jsonl").read_text()
    assert 0 < before.count("\n") < 60
    fedq(*command(job), cwd=tmp_path)
    assert (tmp_path / job / "ledger.jsonl").read_text().startswith(before)
    summary = json.loads((tmp_path / job / "summary.json").read_text())
    assert summary["updates"] == dict.fromkeys(SITES, 60)
    assert job == "exact" or all(2.5 < spent <= 3 for spent in summary["epsilon"].values())
    guesses = fedq("predict", job, "north.csv", cwd=tmp_path).stdout.splitlines()[1:]
    truths = (tmp_path / "north.csv").read_text().splitlines()[1:]
    assert (
        np.mean([guess[0] == truth[-1] for guess, truth in zip(guesses, truths, strict=True)]) > 0.8
    )


def store_a_run(job):
    Path(f"{job}.toml").write_text(JOBS[job])
    run, ledger = subprocess.Popen([FEDQ, *command(job)]), Path(job, "ledger.jsonl")
    while not ledger.exists() or ledger.read_text().count("\n") < 7:
        time.sleep(0.001)
    run.kill()
    time.sleep(2)
    for state in Path(job).glob("**/state"):
        with Store(state):  # Folds the write-ahead log in, which is far smaller.
            pass


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if entry.name.endswith(".service") else entry


if __name__ == "__main__":
    archive, random = (
        ARCHIVES.resolve() / f"stored-{STATE_VERSION}.tar.gz",
        np.random.default_rng(0),
    )
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in SITES:
            x = random.normal(size=(400, 2)).round(1)
            rows = np.column_stack([x, x[:, 0] > x[:, 1]])
            np.savetxt(f"{name}.csv", rows, "%g", ",", header="a,b,disease", comments="")
        for job in JOBS:
            store_a_run(job)
        with tarfile.open(archive, "x:gz") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path, filter=anonymous)
