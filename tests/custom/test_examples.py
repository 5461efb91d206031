"""docs/models.md as written, and the digits' accuracy. `pytest -s` shows the figures."""

import json
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from fedq import load
from fedq.settings import read_toml
from fedq.tasks.custom import load_trainer
from support.command import FEDQ, fedq

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def summary(out):
    return json.loads((out / "summary.json").read_text())


@pytest.fixture
def shell(examples, tmp_path):
    """Runs commands in a copy of the examples' folder, and returns its `out`."""

    def run(script):
        folder = shutil.copytree(examples, tmp_path / "examples")
        path = f"{Path(FEDQ).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(
            ["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, check=True
        )
        return folder / "out"

    return run


@pytest.fixture(scope="module")
def held_out(digits):
    return dict(np.load(digits / "test.npz"))


@pytest.fixture(scope="module")
def nets(examples, library):
    library("torch").set_num_threads(1)
    return runpy.run_path(str(examples / "torch_digits.py"))


@pytest.fixture(scope="module")
def accuracy(held_out, library):
    def of(module, out=None):
        from fedq.adapters.pytorch import load_model

        module = load_model(module, out) if out else module.eval()
        scores = module(library("torch").tensor(held_out["images"]))
        return float(np.mean(scores.argmax(1).numpy() == held_out["labels"]))

    return of


@pytest.fixture(scope="module")
def central(nets, digits, accuracy, library):
    """Plain PyTorch on the pooled images, for as many epochs as each site trains."""
    torch, module = library("torch"), nets["network"]()
    pooled = torch.utils.data.ConcatDataset(map(nets["records"], sorted(digits.glob("site*"))))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.02)
    for _ in range(40):
        for images, labels in torch.utils.data.DataLoader(pooled, 32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(images), labels).backward()
            optimizer.step()
    print(f"\ncentral: {accuracy(module):.1%}")
    return accuracy(module)


def test_the_constants_give_their_weighted_mean(shell, examples):
    assert blocks("python")[0] in (examples / "constants.py").read_text()
    model = load(shell(blocks("sh")[0]) / "constants").weights
    assert model["w"] == pytest.approx(0.435, abs=1e-6)


@pytest.mark.parametrize(("block", "needs"), [(1, "torch"), (2, "sklearn")])
def test_the_pages_trainers_train(library, site, digits, tmp_path, block, needs):
    library(needs)
    (tmp_path / "page.py").write_text(blocks("python")[block])
    trainer = load_trainer(f"{tmp_path}/page.py:trainer")(digits / "site1.npz")
    before = trainer.initial()
    after = site(trainer).fit(trainer.initial())
    assert any((after[name] != before[name]).any() for name in before)


def test_the_numpy_trainer_spends_its_budget_and_learns(examples, digits, held_out, tmp_path):
    sites = [f"--site={path.stem}={path}" for path in digits.glob("site*")]
    trainer = f"--trainer={examples}/numpy_private.py:PrivateSoftmax"
    fedq("run", examples / "digits_private.toml", *sites, trainer, "--out", tmp_path / "out")
    assert 2.9 < max(summary(tmp_path / "out")["epsilon"].values()) <= 3
    scores = (held_out["images"] - 0.3) @ load(tmp_path / "out").weights["w"]
    assert np.mean(scores.argmax(1) == held_out["labels"]) > 0.65


@pytest.mark.slow
def test_every_command_on_the_page(shell, examples, nets, accuracy, central, held_out):
    from fedq.adapters.scikit import load_model

    out = shell("".join(blocks("sh")))
    estimator = runpy.run_path(str(examples / "sklearn_digits.py"))["ESTIMATOR"]
    fitted = load_model(estimator, out / "sklearn", classes=range(10))
    found = {
        "BatchNorm": accuracy(nets["network"](), out / "batch-norm"),
        "DP": accuracy(nets["private_network"](), out / "private"),
        "scikit-learn": fitted.score(held_out["images"], held_out["labels"]),
    }
    print(found)
    assert found["BatchNorm"] >= central - 0.02
    assert found["DP"] > 0.55
    assert 2.9 < max(summary(out / "private")["epsilon"].values()) <= 3
    assert found["scikit-learn"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("train_s", [[10] * 6, [10, 15, 25, 40, 60, 100]], ids=["even", "uneven"])
def test_fewer_bits_cost_under_a_point(
    examples, digits, nets, accuracy, central, tmp_path, train_s
):
    sites = [
        {"name": path.stem, "data": str(path), "train_s": seconds}
        for path, seconds in zip(sorted(digits.glob("site*")), train_s, strict=True)
    ]
    job, found, uploaded = read_toml(examples / "digits.toml"), {}, {}
    for bits in (32, 16, 8):
        job["groups"]["bits"], out = bits, tmp_path / str(bits)
        scenario = {"job": job, "sites": sites, "trainer": f"{examples}/torch_digits.py:batch_norm"}
        (tmp_path / "scenario.toml").write_text(tomli_w.dumps(scenario))
        fedq("scenario", "run", tmp_path / "scenario.toml", "--out", out)
        found[bits], done = accuracy(nets["network"](), out), summary(out)
        uploaded[bits] = sum(done["received_bytes"].values()) / sum(done["updates"].values())
        print(f"\n{bits} bits: {found[bits]:.1%}, {uploaded[bits]:.0f} bytes sent for each update")
    assert found[32] >= central - 0.02
    for bits in (16, 8):
        assert found[bits] > found[32] - 0.01
        # Offers and signatures do not shrink, and this model is small.
        assert uploaded[bits] / uploaded[32] < bits / 32 + 0.04
