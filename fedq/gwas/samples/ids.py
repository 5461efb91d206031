"""Finding samples.tsv, and joining its rows to the genotyped people."""

from collections import Counter
from pathlib import Path

import numpy as np

from fedq.errors import FedqError
from fedq.gwas.genotypes.sets import Genotypes
from fedq.gwas.variants import Rows
from fedq.tables import Table

TABLES = ("samples.tsv", "samples.tsv.gz", "samples.csv", "samples.txt", "samples.xlsx")


def find_table(folder: Path) -> Path:
    files = {file.name.lower(): file for file in folder.iterdir()}
    if found := [files[name] for name in TABLES if name in files]:
        return found[0]
    raise FedqError(
        f"{folder} has no samples.tsv.", "Add a table with IID, the trait and the covariates."
    )


def join_by_id(genotypes: Genotypes, table: Table) -> Rows:
    """Each genotyped person's row in the table, or -1."""
    column = "#IID" if "#IID" in table else "IID"
    listed, genotyped = table.text(column), genotypes.ids
    families = next((table.text(name) for name in ("FID", "#FID") if name in table), None)
    stated = genotypes.people["family"].to_list()
    if stated[0] is None and set(genotyped).isdisjoint(listed):
        # PLINK names a VCF's samples FID_IID.
        if families:
            listed = [f"{family}_{name}" for family, name in zip(families, listed, strict=True)]
        else:
            genotyped = [name.partition("_")[2] or name for name in genotyped]
    elif families and stated[0] is not None and len(set(genotyped)) < len(genotyped):
        listed = [f"{family} {name}" for family, name in zip(families, listed, strict=True)]
        genotyped = [f"{family} {name}" for family, name in zip(stated, genotyped, strict=True)]

    row_of = {name: row for row, name in enumerate(listed) if name is not None}
    repeated = np.array([row_of.get(name or "", row) != row for row, name in enumerate(listed)])
    if repeated.any():
        raise FedqError(
            f"{table.where(column, repeated)}: this ID comes again further down.",
            "Keep one row for each person.",
        )
    twice = Counter(genotyped)
    if (unclear := np.array([twice[name or ""] > 1 for name in listed])).any():
        raise FedqError(
            f"{table.where(column, unclear)}: {genotypes.path.name} has several people of this ID.",
            "Add an FID column, or give everyone an ID of their own.",
        )
    spare = {_loosely(name) for name in genotyped if name not in row_of}
    near = np.array([bool(n and n not in twice and _loosely(n) in spare) for n in listed])
    if near.any():
        raise FedqError(
            f"{table.where(column, near)}: this ID differs from one in the genotypes only in "
            "letter case or zeros.",
            "Spell IDs exactly as the genotypes do. Spreadsheets drop leading zeros.",
        )
    rows = np.array([row_of.get(name, -1) for name in genotyped])
    if (rows < 0).all():
        raise FedqError(
            f"No IID in {table.path} names a person in {genotypes.path.name}.",
            "People are joined by ID, never by order. Use the genotypes' own IDs.",
        )
    return rows


def _loosely(name: str) -> str:
    return name.casefold().lstrip("0").removesuffix(".0")
