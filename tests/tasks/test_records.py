import re
import tomllib

import numpy as np
import pytest
from structlog.testing import capture_logs

from fedq.errors import FedqError
from fedq.tasks.records import Records
from fedq.tasks.schema import Column, Schema
from fedq.tasks.sources import read_source
from support.tables import make_job, patients, write_table

ROWS = np.arange(200)
SCHEMA = Schema("logistic", Column("y", levels=("0", "1")), (Column("u"), Column("v")))


@pytest.fixture
def records(tmp_path):
    def make(more=(), offered=None, columns=None, **job):
        path = write_table(tmp_path / "a.csv", (columns or patients(200)) | dict(more))
        return Records(make_job("logistic", **job), read_source(path), offered)

    return make


@pytest.mark.parametrize("name", ["ID", "patient_id", "PatientID", "MRN", "Record no", "Surname"])
def test_a_column_named_like_an_id_is_left_out_aloud(records, name):
    with capture_logs() as logs:
        assert records({name: ROWS}).features == ("u", "v")
    assert logs[0]["columns"] == [name.lower()]


def test_names_that_merely_end_in_id_are_features(records):
    assert {"lipid", "uric acid"} < set(
        records({"lipid": ROWS / 7, "uric acid": ROWS / 3}).features
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (ROWS + 1000, "look like IDs"),
        (np.random.default_rng(0).integers(10**7, 10**8, 200), "look like IDs"),
        ([f"secret {row}" if row < 3 else "" for row in ROWS], "free text"),
        ([f"secret {row}" if row < 40 else "none" for row in ROWS], "free text"),
        ([f"secret-{row}" for row in ROWS], "IDs, dates or free text"),
        (["secret " * 30] * 200, "IDs, dates or free text"),
        (["secret", *ROWS[1:] / 3], "row 2, column `x`: text in a column of numbers"),
    ],
)
def test_a_column_that_looks_like_one_is_refused(records, values, message):
    with pytest.raises(FedqError, match=message) as raised:
        records({"x": values})
    assert "secret" not in str(raised.value)
    assert records({"x": values}, task={"ignore": ["X"]}).features == ("u", "v")


def test_one_error_names_every_unfit_column_and_its_remedy_works(records):
    more = {"no.": ROWS, "seen": [f"2021-{row}" for row in ROWS], "z": ROWS}
    with pytest.raises(FedqError, match=r"`no\.`, `seen`") as raised:
        records(more, task={"ignore": ["z"]})
    remedy = tomllib.loads(re.search(r"ignore = \[.*?\]", raised.value.remedy)[0])
    assert records(more, task=remedy).features == ("u", "v")


def test_a_stated_category_may_have_a_long_tail(records):
    codes = {"x": [f"E{row}" if row < 40 else "I10" for row in ROWS]}
    assert "x" in records(codes, task={"categories": ["x"]}).features


def test_a_patients_rows_cannot_straddle_the_holdout(records):
    with pytest.raises(FedqError, match='id = "pseudonym"'):
        records({"Pseudonym": ROWS // 4}, evaluation={"holdout": 0.3})


def test_listing_allows_a_count_but_not_free_text(records):
    assert records({"x": ROWS}, task={"features": ["x", "u"]}).features == ("x", "u")
    with pytest.raises(FedqError, match="free text"):
        records({"x": [f"name {row}" for row in ROWS]}, task={"features": ["x"]})


def test_under_dp_repeated_ids_must_be_the_unit(records):
    visits = {"patient_id": ROWS // 4, "visit_id": ROWS}
    for task in ({}, {"id": "visit_id"}):
        with pytest.raises(FedqError, match='id = "patient_id"'):
            records(visits, dp=True, task=task)
    assert records(visits, dp=True, task={"id": "patient_id"}).samples == 50
    assert records(visits).samples == 200


def test_only_offered_columns_are_read(records):
    offered = frozenset({"U", "y"})
    assert records(offered=offered).features == ("u",)
    for task in ({"features": ["v"]}, {"id": "v"}, {"target": "v"}):
        with pytest.raises(FedqError, match="does not offer the column `v`"):
            records(offered=offered, task=task)


def test_a_target_is_checked(records):
    with pytest.raises(FedqError, match="more than two labels"):
        records({"y": ROWS % 3})
    with pytest.raises(FedqError, match='kind = "linear"'):
        records({"y": ROWS / 7})
    with pytest.raises(FedqError, match="row 3, column `y`: the label is neither 0 nor 1"):
        records({"y": ROWS % 2 + 1}).split(SCHEMA)
    train, _ = records({"y": ["?", *ROWS[1:] % 2]}).split(SCHEMA)
    assert len(train) == 199


def test_a_row_is_held_out_whatever_the_other_rows(records):
    def held(columns):
        _, part = records(columns=columns, evaluation={"holdout": 0.3}).split(SCHEMA)
        return set(part.inputs[:, 0])

    columns = patients(200)
    whole, fewer = held(columns), held({k: v[:0:-1] for k, v in reversed(columns.items())})
    assert 40 < len(whole) < 80
    assert whole - {np.float32(columns["u"][0])} == fewer


def test_equal_rows_are_split_and_patients_are_not(records):
    equal = records({"u": ROWS * 0, "v": ROWS * 0, "y": ROWS * 0}, evaluation={"holdout": 0.5})
    assert 70 < len(equal.split(SCHEMA)[1]) < 130
    visits = records({"who": ROWS // 4}, task={"id": "who"}, evaluation={"holdout": 0.5})
    train, held = (set(part.patients) for part in visits.split(SCHEMA))
    assert train and held and not train & held
