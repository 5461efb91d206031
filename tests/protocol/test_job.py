import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedq.errors import FedqError
from fedq.job import parse_job, read_job
from fedq.protocol.identity import Identity, Roster
from fedq.settings import MAX_SETTINGS_BYTES
from support.fuzz import changed_anywhere

TASK = '[task]\nkind = "logistic"\ntarget = "y"\n'


def test_the_defaults_are_private(tmp_path):
    (path := tmp_path / "job.toml").write_bytes(TASK.replace("\n", "\r\n").encode("utf-8-sig"))
    job = read_job(path)
    assert (job.private, job.privacy.epsilon, job.privacy.delta) == (True, 3, 1e-5)
    assert (job.groups.min_size, job.groups.bits, job.training.updates) == (3, 32, 40)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (TASK + "[privacy]\ndp = false", r'needs groups.mode.*\nmode = "pods".*\nmode = "open"'),
        (TASK + "[privacy]\nepsilom = 1", "unknown setting `epsilom`.\nDid you mean `epsilon`"),
        (TASK + "[privacy]\nepsilon = nan", "privacy.epsilon"),
        (TASK + '[privacy]\ndp = false\nepsilon = 1\n[groups]\nmode = "open"', "sets a budget"),
        (TASK + "[groups]\nmin_size = 1", "groups.min_size: expected `int` >= 2"),
        (TASK + "[groups]\nbits = 4", "groups.bits.*\nChoose one of: 8, 16, 32"),
        (TASK + "[timing]\nwait_s = inf", "timing.wait_s"),
        ('[task]\nkind = "forest"', "task.kind.*\nChoose one of: linear, logistic"),
        ('[task]\nkind = "linear"', "missing setting `target`"),
        ('[task]\nkind = "gwas-meta"\n[privacy]\nepsilon = 1', "releases exact statistics"),
        ("[task", "not valid TOML"),
        ("a = " + "[" * 100_000, "nested too deeply|not valid TOML"),
        ("#" * (MAX_SETTINGS_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_wrong_job_names_its_fault(tmp_path, text, says):
    (path := tmp_path / "job.toml").write_text(text)
    with pytest.raises(FedqError, match=says) as raised:
        read_job(path)
    assert str(path) in raised.value.cause


GOOD = {
    "task": {"kind": "mlp", "target": "y", "features": ["a"], "hidden": [4]},
    "training": {"updates": 3, "l2": 0.1},
    "privacy": {"epsilon": 1.0},
    "groups": {"min_size": 3, "mode": "pods", "bits": 8},
}


@given(changed_anywhere(GOOD))
def test_any_table_is_a_job_or_a_clear_error(table):
    try:
        assert parse_job(table).groups.min_size >= 2
    except FedqError as error:
        assert error.cause.startswith("job")


@given(st.integers(1, 12), st.integers(2, 5))
def test_pods_form_in_name_order_and_leftovers_join_the_last(count, size):
    sites = {f"s{n:02}": Identity(bytes([n]) * 32).public for n in reversed(range(count))}
    pods = sorted(set(Roster(Identity(b"a" * 32).public, sites, pod_size=size).pod_of.values()))
    assert [name for pod in pods for name in pod] == sorted(sites)
    assert {len(pod) for pod in pods[:-1]} <= {size}
    assert min(size, count) <= len(pods[-1]) < 2 * size
