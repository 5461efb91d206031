import csv
import io

import polars as pl
import pytest
from structlog.testing import capture_logs

from fedq.errors import FedqError
from fedq.tasks.model import Model
from fedq.tasks.network import initial_weights
from fedq.tasks.predictions import write_csv
from fedq.tasks.schema import Column, Schema
from support.command import fedq
from support.tables import make_job, share_out, train, write_table

LINEAR = Schema("linear", Column("y"), (Column("u"),))


def model(schema=LINEAR):
    """Its first output is u."""
    weights = initial_weights(schema.sizes)
    weights["weight"][0] = 1
    return Model(weights, schema.metadata())


def printed(path, keep=(), schema=LINEAR):
    out = io.StringIO()
    write_csv(model(schema).predict(path, keep), out)
    return out.getvalue()


def test_kept_columns_come_first_and_as_written(tmp_path):
    model().save(tmp_path)
    path = write_table(tmp_path / "x.csv", {"u": [1, 2], "Ward": ["a,b", ""], "ID": ["007", "NA"]})
    done = fedq("predict", tmp_path, path, "--keep", "id", "--keep", "Ward")
    assert done.stdout == 'id,Ward,prediction\n007,"a,b",1.0\nNA,,2.0\n'


@pytest.mark.parametrize(("name", "message"), [("x", "no column `x`"), ("prediction", "Rename")])
def test_a_column_that_cannot_be_kept_is_named(tmp_path, name, message):
    path = write_table(tmp_path / "x.csv", {"u": [1], "Prediction": [2]})
    with pytest.raises(FedqError, match=message):
        model().predict(path, keep=[name])


@pytest.mark.parametrize(
    ("content", "warns"),
    [
        ("u,v\n1,0\n,\n3,0\n", True),
        ("u,v\n\n1,0\n\n,\n3,0\n,\n\n", True),
        ("u\n1\n\n3\n", True),
        ("Title\n\nu,v\n1,0\n3,0\n\n", False),
        ('u,v\n1,"x\n\ny"\n3,z\n', False),
    ],
)
def test_blank_rows_change_no_prediction_and_are_told_of(tmp_path, content, warns):
    (path := tmp_path / "x.csv").write_text(content)
    with capture_logs() as logged:
        assert printed(path) == "prediction\n1.0\n3.0\n"
    assert len(logged) == warns


def test_one_column_is_kept_by_its_name(tmp_path):
    pl.DataFrame({"u": [1, None, -1], "id": [7, None, 9]}).write_parquet(tmp_path / "x")
    found = model().predict(tmp_path / "x", keep="id")
    assert (found["id"].tolist(), found["prediction"].tolist()) == (["7", "9"], [1, -1])


def test_unknown_levels_are_counted_and_not_quoted(tmp_path):
    schema = Schema("linear", Column("y"), (Column("sex", levels=("F", "M")),))
    path = write_table(tmp_path / "x.csv", {"sex": ["F", "Male", "Male", ""], "n": [1] * 4})
    with capture_logs() as logged:
        model(schema).predict(path)
    assert [(line["column"], line["rows"]) for line in logged] == [("sex", 2)]
    assert "Male" not in str(logged)


@pytest.mark.parametrize("text", ["=1+1", "-1+1", "+44-20", "@A1", "\t=A1", "-2", "-1,5e3", "++"])
def test_no_text_becomes_a_formula(tmp_path, text):
    name = text.strip()
    path = write_table(tmp_path / "x.csv", {"u": [1, 1], name: [text, "x"]})
    schema = Schema("softmax", Column("y", levels=(text, "x")), (Column("u"),))
    header, row, _ = csv.reader(io.StringIO(printed(path, [name], schema)))
    mark = "" if text in ("-2", "-1,5e3", "++") else "'"
    assert (header[0], row[0], row[1]) == (mark + name, mark + text, mark + text)


@pytest.mark.parametrize("dp", [False, True])
def test_a_category_that_is_coded_otherwise_is_refused(federation, tmp_path, dp):
    columns = {"sex": ["F", "M"] * 300, "y": [0, 1] * 300}
    job = make_job("logistic", dp=dp, training={"updates": 1})
    trained = train(federation, job, share_out(tmp_path, columns)).model
    with pytest.raises(FedqError, match="`sex` has none of the model's levels"):
        trained.predict(write_table(tmp_path / "x.csv", {"sex": ["female", "male"]}))
