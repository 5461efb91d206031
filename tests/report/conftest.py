import json
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import polars as pl
import pytest

from fedq import write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.size, self._tree = path.stat().st_size, TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self._tree.close()
        self.text = " ".join(self.root.find("body").itertext())

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag == "meta":
            self._tree.end(tag)

    def handle_endtag(self, tag):
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def section(self, title):
        return next(s for s in self.root.iter("section") if s.findtext("h2") == title)

    def rows(self, title):
        header, *rows = (
            ["".join(cell.itertext()) for cell in row] for row in self.section(title).iter("tr")
        )
        return [dict(zip(header, row, strict=True)) for row in rows]

    def paths(self, title, kind):
        found = self.section(title).iter("path")
        return [path.get("d") for path in found if path.get("class") == kind]

    @property
    def cards(self):
        return {card[0].text: card[1].text for card in self.root.iterfind(".//*[@class='card']")}


@pytest.fixture(scope="session")
def report():
    return lambda folder: Page(write_report(folder))


@pytest.fixture(scope="session")
def write_run():
    """`write_run(folder, summary, ledger=[...], timeline=[...])`."""

    def write(folder, summary, **logs):
        (folder / "summary.json").write_text(json.dumps({"format": 1, "state": "done", **summary}))
        for name, lines in logs.items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
        return folder

    return write


@pytest.fixture(scope="session")
def write_gwas(write_run):
    """Null results on 23 chromosomes. `changes` gives other cells, by row and column."""

    def write(folder, count, changes=(), **summary):
        rows, p = np.arange(count), np.random.default_rng(0).random(count)
        each = -(-count // 23) or 1
        table = pl.DataFrame(
            {
                "chromosome": rows // each + 1,
                "base_pair_location": (rows % each + 1) * (10**8 // each),
                "p_value": pl.Series(p).cast(pl.String),
                "neg_log_10_p_value": -np.log10(p),
                "rsid": "rs" + pl.Series(rows).cast(pl.String),
                "beta": p - 0.5,
            }
        ).with_columns(effect_allele=pl.lit("A"), other_allele=pl.lit("G"))
        for row, cells in dict(changes).items():
            for name, value in cells.items():
                table[row, name] = value
        table.write_csv(folder / "results.tsv", separator="\t", null_value="NA")
        return write_run(folder, {"job": {"task": {"kind": "gwas-meta"}}, **summary})

    return write
