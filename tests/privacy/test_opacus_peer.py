import pytest


def test_the_benchmark_compares_trainers_that_learn_the_same(library):
    library("opacus")
    from fedq_scenarios.bench.opacus_peer import measure

    result = measure(2000, 10, 200)
    assert result["fedq_accuracy"] > 0.95
    for peer in ("opacus", "opacus_indexed"):
        assert result[f"{peer}_accuracy"] == pytest.approx(result["fedq_accuracy"], abs=0.04)
    assert result["speedup"] == result["opacus_s"] / result["fedq_s"]
