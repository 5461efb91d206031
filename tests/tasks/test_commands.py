import csv
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from fedq.errors import FedqError
from fedq.job import parse_job
from fedq.tasks.model import Model, load
from fedq.tasks.schema import METADATA_KEY
from support.command import fedq
from support.tables import patients, share_out, write_table

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/tables.md").read_text()


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def table(text):
    return list(csv.DictReader(text.splitlines()))


def test_the_two_slopes_example_gives_their_weighted_mean(tmp_path):
    folder = ROOT / "sites/examples/two_slopes"
    commands = re.findall(r"#   fedq (.*)", (folder / "job.toml").read_text())
    for command in commands:
        done = fedq(
            *shlex.split(command.replace("results", str(tmp_path)), comments=True), cwd=folder
        )
    at_zero, at_one = (float(row["prediction"]) for row in table(done.stdout))
    own = [
        np.polyfit(*np.loadtxt(folder / f"{n}.csv", delimiter=",", skiprows=1).T, 1)[0]
        for n in "ab"
    ]
    assert at_one - at_zero == pytest.approx(np.average(own, weights=[500, 300]), abs=1e-5)


def test_the_manuals_first_example_and_compare(tmp_path):
    columns = patients(1500)
    paths = share_out(tmp_path, columns)
    for path in paths.values():
        path.write_text(path.read_text().replace("y", "disease", 1))
    write_table(tmp_path / "new.csv", {"V": [0, 0], "u": [-2, 2]})
    (tmp_path / "job.toml").write_text(examples("toml")[0])
    run, predict = (shlex.split(line)[1:] for line in examples("sh")[0].splitlines())
    compared = fedq("compare", *run[1:], cwd=tmp_path)
    assert re.search(r"auc +\| +local \| +federated \| personalised \| +pooled", compared.stdout)
    results = json.loads((tmp_path / "results/comparison.json").read_text())["sites"]
    aucs = [each["auc"] for each in results["all sites"].values()]
    assert 0.75 < max(aucs) - 0.05 < min(aucs)
    kept = next(tmp_path.glob("results/parties/a/jobs/*/comparison.json"))
    assert json.loads(kept.read_text())["federated"] == pytest.approx(results["a"]["federated"])
    assert max(json.loads((tmp_path / "results/summary.json").read_text())["epsilon"].values()) <= 3
    low, high = table(fedq(*predict, cwd=tmp_path).stdout)
    assert (low["prediction"], high["prediction"]) == ("0", "1")
    assert float(low["probability"]) < 0.3 < 0.7 < float(high["probability"])


def test_only_reading_a_table_imports_polars():
    modules = "fedq.tasks.table_study, fedq.tasks.table_site, fedq.tasks.custom"
    check = f"import sys, {modules}; assert not {{'polars', 'scipy'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_manuals_jobs_are_valid():
    assert all(parse_job(tomllib.loads(text)).trains for text in examples("toml"))


def test_a_custom_model_loads_but_does_not_predict(tmp_path):
    Model({"w": np.arange(3)}, {}).save(tmp_path)
    assert load(tmp_path).weights["w"].tolist() == [0, 1, 2]
    assert "not a built-in model" in fedq("predict", tmp_path, "x.csv", ok=False).stderr


def test_damaged_and_newer_models_are_refused(tmp_path):
    with pytest.raises(FedqError, match="Cannot read"):
        load(tmp_path)
    Model({"w": np.zeros(1)}, {METADATA_KEY: '{"format": 2}'}).save(tmp_path)
    with pytest.raises(FedqError, match="newer fedq"):
        load(tmp_path).predict("x.csv")
    (tmp_path / "model.safetensors").write_bytes(b"junk")
    with pytest.raises(FedqError, match="damaged"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "metric"), [("heart", "auc"), ("hapmap", "r2")])
def test_the_manuals_comparisons(tmp_path, real_data, monkeypatch, name, metric):
    [script] = [text for text in examples("sh") if f"{name}.toml" in text]
    [job] = [text for text in examples("toml") if f"# {name}.toml" in text]
    (tmp_path / f"{name}.toml").write_text(job)
    (tmp_path / "data").symlink_to(real_data)
    (tmp_path / "sites").symlink_to(ROOT / "sites")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    found = json.loads((tmp_path / name / "comparison.json").read_text())["sites"]["all sites"]
    assert found["federated"][metric] > found["pooled"][metric] - 0.02
