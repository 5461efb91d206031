import csv
import gzip
import io

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedq.errors import FedqError
from fedq.tables import files, read_table

CLEAN = "id,age,chol,sick\n007,63,1233.5,1\n008,-4,,0\n009,41,0.125,1\n"
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", "  "),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1233", "1.233"),
    "quoted decimal commas": CLEAN.replace("1233.5", '"1233,5"').replace("0.125", '"0,125"'),
    "thousands": CLEAN.replace("1233.5", '"1,233.5"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "quoted header": CLEAN.replace("id,age,chol,sick", '"id","age","chol","sick"'),
    "all quoted": "".join('"' + x.replace(",", '","') + '"\n' for x in CLEAN.splitlines()),
    "letter case": CLEAN.replace("id,age,chol,sick", "ID, Age ,CHOL,Sick"),
    "title": "Ward 3 export\n\n" + CLEAN,
    "title with a comma": "Ward 3, March\n" + CLEAN,
    "padded titles": "Ward 3,,,\nExported:,2024-03-01,,\n,,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "spare columns": CLEAN.replace("\n", ",,\n"),
    "row labels": "".join(f"{n or ''},{x}\n" for n, x in enumerate(CLEAN.splitlines())),
    "other order": "".join(",".join(x.split(",")[::-1]) + "\n" for x in CLEAN.splitlines()),
    "yes and no": CLEAN.replace(",1\n", ",Yes\n").replace(",0\n", ",no\n"),
    "other digits": CLEAN.replace("63", "６３").replace("-4", "−4"),
    **{f"missing {m}": CLEAN.replace(",,", f",{m},") for m in ("?", "NA", "n/a", "NaN", " ")},
}
ROWS = [["007", 63, 1233.5, True], ["008", -4, None, False], ["009", 41, 0.125, True]]


def read(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path)


def assert_clean(table):
    assert sorted(name.lower() for name in table.names) == ["age", "chol", "id", "sick"]
    assert table.text("id") == ["007", "008", "009"]
    np.testing.assert_array_equal(
        [table.numbers(name) for name in ("age", "chol", "sick")],
        [[63, -4, 41], [1233.5, np.nan, 0.125], [1, 0, 1]],
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_ordinary_form_reads_alike(tmp_path, form):
    assert_clean(read(tmp_path, FORMS[form]))


def test_gzip_and_parquet_are_known_by_their_contents(tmp_path):
    assert_clean(read(tmp_path, gzip.compress(FORMS["decimal commas"].encode(), mtime=0)))
    buffer = io.BytesIO()
    pl.DataFrame(ROWS, ["id", "age", "chol", "sick"], orient="row").write_parquet(buffer)
    assert_clean(read(tmp_path, buffer.getvalue()))


def workbook(library, *sheets):
    library("fastexcel")
    buffer = io.BytesIO()
    with library("xlsxwriter").Workbook(buffer) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return buffer.getvalue()


def test_workbooks(tmp_path, library):
    sheet = [["Ward 3"], [], ["id", "age", "chol", "sick"], *ROWS]
    assert_clean(read(tmp_path, workbook(library, [["Notes"]], sheet, [])))
    tiny = read(tmp_path, workbook(library, [["a", "b"], [1.23456789012e-12, 1]]))
    assert tiny.numbers("a") == [1.23456789012e-12]
    with pytest.raises(FedqError, match="several sheets"):
        read(tmp_path, workbook(library, sheet, sheet))


def test_another_column_settles_an_ambiguous_mark(tmp_path):
    assert read(tmp_path, "a;b\n1,234;0,5\n").numbers("a") == [1.234]
    assert read(tmp_path, "a;b\n1.234;0,5\n").numbers("a") == [1234]
    assert read(tmp_path, "a;b\n1,234;0.5\n").numbers("a") == [1234]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("1,2\n3,4\n", "no header"),
        ("a,A\n1,2\n", "columns 1 and 2 have the same name"),
        ("a,b\n1,2\n3\n4,5\n", "row 3 has 1 cells"),
        ("a,b\n1,2\n1,2\n3\n4,5,6\n", "row 4 has 1 cells"),
        ("a,b\n1,2\n1,2\n3\n4,5,\n", "row 4 has 1 cells"),
        ('a,b\n1,2\n1,2\n3\n4,"5,6"\n', "row 4 has 1 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3 has 3 cells"),
        ('b,a\n1,2\n3,"x\n4,5\n6,7\n', "row 3: a quoted cell runs on"),
        ("b,a\nx,1\ny,2\nTotal,3\n", "row 4 looks like a row of totals"),
        ("a;b\n1,234;2\n", "row 2, column `a`: cannot tell a decimal mark"),
        ("t\n\na,b\n1,2\n\nsecret,3\n", "row 6, column `a`: expected a number"),
        ("a,b\n1,2\ninf,3\n", "row 3, column `a`: the number is infinite"),
        ("b,c\n1,2\n", "has no column `a`"),
        ("a,b\n1,é\n".encode("latin-1"), "not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
        (b"PAR1 and no more PAR1", "damaged Parquet"),
    ],
)
def test_a_fault_is_named_but_no_value(tmp_path, content, message):
    with pytest.raises(FedqError, match=message) as raised:
        read(tmp_path, content).numbers("a")
    assert "secret" not in str(raised.value)


def test_a_small_file_cannot_unpack_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TABLE_BYTES", 1 << 20)
    with pytest.raises(FedqError, match="over the limit"):
        read(tmp_path, gzip.compress(b"a,b\n" + b"1,2\n" * (1 << 19)))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.floats(-1e300, 1e300), st.text('xyz,;" \t', max_size=6)), min_size=2),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerows([("a", "b"), *((number, f"w{word}w") for number, word in rows)])
    table = read(tmp_path_factory.mktemp("t"), text.getvalue())
    assert table.numbers("a").tolist() == [number for number, _ in rows]
    assert table.text("b") == [f"w{word}w" for _, word in rows]
