import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fedq.adapters.layout import unpack
from fedq.contract import Charge, Statements, StudyContext, Unanswered
from fedq.errors import FedqError, Rejected
from fedq.kinds import open_study
from fedq.privacy.accountant import epsilon
from fedq.tasks.custom import load_trainer
from support.plain import PlainFederation


@dataclass
class Fake:
    weights: dict = field(default_factory=lambda: {"w": np.zeros(2, np.float32)})
    fit: object = dict
    samples: object = 10
    charge: object = None
    statistics: tuple = ()

    def initial(self):
        return self.weights


@pytest.fixture
def study(job, site):
    def open_for(trainers, earlier=None):
        sites = {name: site(each, name) for name, each in zip("abcde", trainers, strict=False)}
        profiles = {name: each.profile for name, each in sites.items()}
        return open_study(StudyContext(job(), profiles, earlier)), sites

    return open_for


drive = PlainFederation(None).drive


def test_one_site_gives_the_initial_model_whole(study):
    def weights(value):
        return {
            "turned": np.arange(6.0).reshape(2, 3).T + value,
            "scalar": np.float16(2),
            "count": np.array(7),
            "bn.running_var": np.ones(2),
            "mean": np.ones(1),
        }

    start = drive(*study([Fake(weights(value), statistics=["mean"]) for value in range(3)]))
    np.testing.assert_equal(start.weights, weights(0))
    assert start.statistics == {"mean", "bn.running_var"}


@pytest.mark.parametrize(
    "failure", [Statements({}), Unanswered({"a": "left"}), Statements({"a": b"junk"})]
)
def test_the_other_sites_are_asked_if_the_first_fails(study, failure):
    running, sites = study([Fake()] * 3)
    first = next(running)
    assert (first.sites, first.enough) == (("a",), 0)
    assert running.send(failure).sites == ("b",)
    last = running.send(failure)
    assert (last.sites, last.enough) == (("a", "b", "c"), 1)
    with pytest.raises(StopIteration):
        running.send(Statements({"c": sites["c"].answer("initial", b"").body}))


def test_what_a_trainer_has_learnt_never_leaves_as_an_initial_model(site):
    trainer = Fake()
    opened = site(trainer)
    trainer.weights["w"] += 5
    assert not safetensors.numpy.load(opened.answer("initial", b"").body)["w"].any()
    with pytest.raises(Rejected):
        opened.answer("weights", b"")


def test_the_odd_site_out_leaves_and_names_the_tensor(study):
    running, sites = study([Fake({"w": np.zeros(3), "v": np.ones(1)}), Fake(), Fake(), Fake()])
    start = drive(running, sites)
    sites["b"].learner(start.preparation)
    with pytest.raises(FedqError, match=r"of a .*`w` is float64\[3\], not float32\[2\]; `v` is ex"):
        sites["a"].learner(start.preparation)


def test_too_few_sites_agree(study):
    with pytest.raises(FedqError, match="with a, c:\nAt b, `w` is missing; `v` is extra"):
        drive(*study([Fake(), Fake({"v": np.ones(1)}), Fake()]))


def test_an_earlier_model_must_match(study):
    earlier = safetensors.numpy.save({"w": np.ones(2, np.float32)})
    assert drive(study([Fake()] * 3, earlier)[0], {}).weights["w"].tolist() == [1, 1]
    with pytest.raises(FedqError, match=r"earlier model does not match.*`v` is missing"):
        drive(*study([Fake({"v": np.ones(1)})] * 3, earlier))


@given(st.binary(max_size=40))
def test_a_malformed_description_is_no_layout(junk):
    assert unpack(junk) == unpack(zlib.compress(junk)) == {}


@pytest.mark.parametrize(
    ("trainer", "cause"),
    [
        (object(), "has no `samples`, `initial`, `fit`"),
        (Fake(samples=0), "`samples`"),
        (Fake(samples=2.5), "`samples`"),
        (Fake([np.ones(1)]), "returned list"),
        (Fake({}), "an empty dict"),
        (Fake({1: np.ones(1)}), "name"),
        (Fake({"w": np.ones(1, complex)}), "`w` as complex128"),
        (Fake({"w": np.array([np.nan])}), "NaN or infinity in `w`"),
        (Fake(statistics=["typo"]), "`typo`"),
        (Fake(fit=lambda w: None), "fit.. returned NoneType"),
        (Fake(fit=lambda w: {"v": w["w"]}), "`w` is missing; `v` is extra"),
        (Fake(fit=lambda w: {"w": np.ones((2, 1))}), r"`w` is float32\[2, 1\], not float32\[2\]"),
        (Fake({"n": np.array(1)}, lambda w: {"n": 0.5}), r"`n` is float64\[\], not int64"),
    ],
)
def test_a_faulty_trainer_is_named(site, trainer, cause):
    with pytest.raises(FedqError, match=cause):
        site(trainer).fit(trainer.initial())


def test_a_widened_float_is_narrowed_and_order_is_kept(site):
    trainer = Fake({"z": np.ones(1, np.float32), "a": np.ones(1, np.float32)})
    trainer.fit = lambda weights: {name: np.array([float(i)]) for i, name in enumerate(weights)}
    trained = site(trainer).fit(dict(sorted(trainer.weights.items())))
    assert (trained["z"][0], trained["a"][0], trained["a"].dtype) == (0, 1, np.float32)


@pytest.mark.parametrize("setting", ["learning_rate", "proximal"])
def test_a_setting_that_the_trainer_would_ignore_is_refused(site, setting):
    with pytest.raises(FedqError, match=f"training.{setting}"):
        site(Fake(), **{setting: 0.1})


def on_fire(_):
    raise RuntimeError("disk on fire")


def quoting(record):
    raise ValueError(f"cannot parse {record}")


@pytest.mark.parametrize(
    ("fit", "shown"),
    [
        (on_fire, "RuntimeError: disk on fire"),
        (quoting, "ValueError: cannot parse …"),
        (lambda record: float(record), "ValueError .*float.record"),
        (lambda record: {}[record], "KeyError"),
        (lambda record: Path(record).read_text(), "FileNotFoundError: No such file"),
        (lambda record: getattr(np, record), "AttributeError"),
        (lambda record: sys.exit(record), "SystemExit"),
    ],
)
def test_an_exception_is_placed_and_quotes_no_record(site, tmp_path, fit, shown):
    record = "Jane Doe"
    with pytest.raises(FedqError, match=shown) as raised:
        site(Fake(fit=lambda _: fit(record))).fit(Fake().weights)
    assert "test_task.py, line" in str(raised.value)
    assert record not in str(raised.value)
    details = tmp_path / "a" / "trainer-error.txt"
    assert "Traceback" in details.read_text()
    assert details.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("charge", "cause"),
    [
        (None, r"(?s)declares no `charge`.*fedq.Charge\(rate, noise, steps\).*dp = false"),
        (Charge(0.1, 0.0), "not valid.*noise"),
        (Charge(1, 0.5), "One fit.. of the trainer costs ε = 10"),
    ],
)
def test_dp_refuses_a_trainer_that_cannot_be_charged(site, charge, cause):
    with pytest.raises(FedqError, match=cause):
        site(Fake(charge=charge), epsilon=3)


def test_the_plan_is_as_many_updates_as_fit(site):
    trainer = Fake(charge=Charge(np.float64(1), 10, np.int64(5)))
    assert site(trainer, epsilon=3, updates=4).plan == (Charge(1, 10, 20),)
    assert site(trainer, epsilon=3, updates=99).plan == (Charge(1, 10, 50),)
    assert epsilon([Charge(1, 10, 50)], 1e-5) <= 3 < epsilon([Charge(1, 10, 55)], 1e-5)
    assert (site(trainer).plan, site(trainer).charge) == ((), None)


def test_dp_holds_back_an_update_whose_charge_changed(site):
    trainer = Fake(charge=Charge(1, 10))
    opened = site(trainer, epsilon=3)
    trainer.charge = Charge(1, 1)
    with pytest.raises(FedqError, match="changed its `charge`"):
        opened.fit(trainer.weights)


def test_dp_holds_back_batch_norm_averages(site):
    def fit(weights):
        weights["bn.running_mean"] += 1
        return weights

    trainer = Fake({"bn.running_mean": np.zeros(1)}, fit, charge=Charge(1, 10))
    with pytest.raises(FedqError, match=r"changed `bn\.running_mean`"):
        site(trainer, epsilon=3).fit(trainer.weights)


def test_a_trainer_file_may_import_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "neighbouring_module.py").write_text("SAMPLES = 4")
    (tmp_path / "my model.py").write_text(
        "from __future__ import annotations\nimport dataclasses, neighbouring_module\n"
        "@dataclasses.dataclass\nclass T:\n path: str\n samples: int = neighbouring_module.SAMPLES"
    )
    assert load_trainer(f"{tmp_path}/my model.py:T")(Path()).samples == 4


@pytest.mark.parametrize(
    ("source", "reference", "cause"),
    [
        ("", "t.py", "FILE.py:NAME"),
        ("", "absent.py:T", "absent.py does not exist"),
        ("def make(path): ...", "t.py:T", "no function or class named `T`.\nIt defines: make"),
        ("def T(:", "t.py:T", r"SyntaxError.*t\.py, line 1"),
        ("\nimport tensorflaw", "t.py:T", r"No module named 'tensorflaw'.*t\.py, line 2"),
    ],
)
def test_a_trainer_that_cannot_be_loaded(tmp_path, source, reference, cause):
    (tmp_path / "t.py").write_text(source)
    with pytest.raises(FedqError, match=cause):
        load_trainer(f"{tmp_path}/{reference}")
