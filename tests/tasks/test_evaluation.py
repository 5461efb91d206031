import msgspec
import numpy as np
import pytest

from fedq.contract import Unanswered
from fedq.errors import Rejected
from fedq.tasks.evaluation import EVALUATE, Exam
from fedq.tasks.metrics import measure
from fedq.tasks.network import Examples
from fedq.tasks.probes import FIXED_POINT
from fedq.tasks.schema import Column, Schema
from fedq.tasks.scoring import Scorer, pool
from support.tables import make_job, patients, share_out, train


def trained_on(federation, folder, kind="logistic", dp=False, rows=1200, **evaluation):
    job = make_job(kind, dp=dp, training={"updates": 9}, evaluation={"holdout": 0.5, **evaluation})
    return train(federation, job, share_out(folder, patients(rows)))


def judge(federation, trained, history=()):
    return federation.drive(
        trained.start.evaluator(trained.model.weights, list(history)), trained.sites
    )


def exam(trained, team):
    return msgspec.msgpack.encode(Exam(trained.model.schema, bytes(12), team))


@pytest.mark.parametrize(("dp", "within"), [(False, 0.002), (True, 0.04)])
@pytest.mark.parametrize("kind", ["linear", "logistic", "softmax"])
def test_summed_metrics_are_those_of_the_pooled_rows(federation, tmp_path, kind, dp, within):
    trained = trained_on(federation, tmp_path, kind, dp, rows=6000)
    held_out = pool(learner.held_out for learner in trained.learners.values())
    expected = measure(trained.model.schema, trained.model.weights, held_out)
    found = judge(federation, trained).metrics
    for name in ["loss"] if kind == "linear" else ["loss", "accuracy", "auc"]:
        assert found[name] == pytest.approx(expected[name], abs=within)


def test_metrics_agree_with_scikit_learn(federation, tmp_path, library):
    peer = library("sklearn") and __import__("sklearn.metrics").metrics
    trained, truth = trained_on(federation, tmp_path), patients(1200)["y"][:400]
    predicted = trained.model.predict(tmp_path / "a.csv")
    assert Scorer(trained.model.metadata, tmp_path / "a.csv").metrics(
        trained.model.weights
    ) == pytest.approx(
        {
            "loss": peer.log_loss(truth, predicted["probability"]),
            "accuracy": peer.accuracy_score(truth, predicted["prediction"]),
            "auc": peer.roc_auc_score(truth, predicted["probability"]),
        }
    )


def test_a_job_stops_once_the_loss_has_stalled(federation, tmp_path):
    trained = trained_on(federation, tmp_path, patience=2)
    loss = judge(federation, trained).metrics["loss"]
    assert not judge(federation, trained, [{"loss": loss}]).stop
    assert not judge(federation, trained, [{"loss": loss + 0.1}] * 2).stop
    assert judge(federation, trained, [{"loss": loss}] * 2).stop
    assert not judge(federation, trained, [{"loss": loss, "loss_noise": 0.1}] * 2).stop


def test_exact_metrics_go_to_one_team_and_others_get_noised_ones(federation, tmp_path):
    trained = trained_on(federation, tmp_path)
    assert "loss_noise" not in judge(federation, trained).metrics
    site = trained.sites["a"]
    assert site.answer(EVALUATE, exam(trained, ("a", "b", "c"))).members == {"a", "b", "c"}
    with pytest.raises(Rejected, match="already_released"):
        site.answer(EVALUATE, exam(trained, ("a", "b", "c", "d")))
    federation.interfere = lambda question: question.sites and Unanswered({"c": "absent"})
    assert judge(federation, trained).metrics["loss_noise"] > 0


def test_under_dp_metrics_are_noised_and_planned(federation, tmp_path):
    trained = trained_on(federation, tmp_path, dp=True, every=3)
    site = trained.sites["a"]
    with pytest.raises(Rejected):
        site.answer(EVALUATE, exam(trained, ("a", "b", "c")))
    answers = [site.answer(EVALUATE, exam(trained, None)) for _ in range(40)]
    spread = np.std([answer.values / FIXED_POINT for answer in answers], axis=0).mean()
    assert spread == pytest.approx(2 * answers[0].charge.noise, rel=0.1)
    assert (site.plan[1].noise, site.plan[1].steps) == (answers[0].charge.noise, 4)


@pytest.mark.parametrize("weight", [0, 3e38, -3e38, np.nan])
@pytest.mark.parametrize("labels", [None, ("0", "1")])
def test_no_model_lets_a_patient_exceed_the_sensitivity(weight, labels):
    schema = Schema("logistic" if labels else "linear", Column("y", levels=labels), (Column("u"),))
    crafted = Exam(schema, np.full(2, weight, "<f4").tobytes(), None)
    patient = Examples(np.full((9, 1), 4, "f4"), np.ones((9, 1), "f4"), np.zeros(9, int))
    assert np.linalg.norm(crafted.tally(patient)) <= crafted.sensitivity + 1e-9
