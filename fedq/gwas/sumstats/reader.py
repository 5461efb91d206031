"""A summary-statistics file in any dialect, as the one table that `screen` takes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist

import numpy as np
import polars as pl

from fedq.errors import FedqError
from fedq.gwas.faults import Fault
from fedq.gwas.sumstats.carriers import Floors
from fedq.gwas.sumstats.delimited import MISSING, Header, find_header, read_blocks
from fedq.gwas.sumstats.dialects import Dialect, familiarity, fold, recognise
from fedq.gwas.variants import MAX_VARIANTS
from fedq.settings import convert, read_toml

_LABELS = ("chromosome", "effect", "other", "reference", "alternate", "test", "failure")
_TEXTS = ("name", "vcf_format", "vcf_sample")
_COUNTS = ("position", "n", "cases", "controls")
# Where a standard error can come from, best first.
_ERRORS = (("standard_error",), ("z",), ("ci_lower", "ci_upper"), ("neg_log_10_p",), ("p",))
_VCF_FIELDS = {"beta": "ES", "standard_error": "SE", "frequency": "AF", "n": "SS", "info": "SI"}
# Some versions of SAIGE write these headings and no fields under them.
_SAIGE_SPARE = ("pvaluenac", "isspaconverge")


@dataclass(frozen=True)
class Sumstats:
    dialect: str
    # The heading of each column that was used, by role.
    headings: dict[str, str]
    table: pl.DataFrame
    floors: Floors


def mapping_path(path: Path) -> Path:
    return path.with_name(path.name + ".columns.toml")


def read_sumstats(path: Path, offered: Collection[str] | None = None) -> Sumstats:
    """Reads only the `offered` columns, if given.

    The mapping is the site's own file. One from the job could turn a site's signs round between
    two runs, whose difference would then be that site's statistics.
    """
    sidecar = mapping_path(path)
    stated = read_toml(sidecar) if sidecar.exists() else {}
    n = stated.pop("n") if type(stated.get("n")) is int else None
    mapping = convert(stated, dict[str, str], str(sidecar))
    bim = mapping.pop("bim", None)
    header = find_header(path, lambda row: familiarity(row) + len({*row} & {*mapping.values()}))
    try:
        header = _align(header)
        shown = [name if offered is None or name in offered else "" for name in header.headings]
        dialect = _narrow(recognise(shown, mapping), header, bim is not None)
    except FedqError as error:
        remedy = f'Name the columns in {sidecar}, with lines such as: effect = "A1"'
        raise FedqError(f"{path}: {error.cause}.", error.remedy or remedy) from None
    table = _stack(_blocks(path, header, dialect))
    headings = {role: header.headings[at] for role, at in dialect.columns.items()}
    if "beta" in headings and "beta" not in mapping and _are_ratios(table["beta"]):
        heading = headings["beta"]
        raise FedqError(
            f"{path}: `{heading}` is never negative and lies around 1, as odds ratios do.",
            f'Say which it is in {sidecar}: odds_ratio = "{heading}", or beta = "{heading}".',
        )
    if bim is not None:
        table = _alleles_from_bim(table, path.parent / bim)
    if n is not None:
        table, headings["n"] = table.with_columns(n=pl.lit(float(n))), f"{n} in every row"
    return Sumstats(dialect.name, headings, table, Floors.of(dialect))


def _are_ratios(column: pl.Series) -> bool:
    """Some files turn every β positive, but those seldom lie closely around 1."""
    if (column < 0).any() or len(known := column.drop_nans()) < 20:
        return False
    low, high = np.quantile(known.clip(0, 10).to_numpy(), [0.25, 0.75])
    return bool(0.5 < low < 1 < high < 2)


def _align(header: Header) -> Header:
    """Makes the headings match the rows, where a tool is known to write them otherwise."""
    headings, widths = header.headings, {len(row) for row in header.sample}
    if not widths:
        raise FedqError("there are no rows under the header", "Check that it is the right file.")
    if len(headings) in widths:
        return header
    if widths == {len(headings) + 1}:
        # Either every line ends in a separator, or R wrote row names first.
        trailing = not any(row[-1] for row in header.sample)
        if trailing or all(row[0].isdigit() for row in header.sample):
            return replace(header, headings=[*headings, ""] if trailing else ["", *headings])
    for fewer in (
        list(filter(None, headings)),
        [h for h in headings if fold(h) not in _SAIGE_SPARE],
    ):
        if len(fewer) in widths:
            return replace(header, headings=fewer)
    raise FedqError(
        f"the header on line {header.line} has {len(headings)} fields, but the rows have "
        f"{min(widths)}",
        "Give every column one heading.",
    )


def _narrow(dialect: Dialect, header: Header, has_bim: bool) -> Dialect:
    """Keeps the columns that are needed, and checks that those are enough."""
    columns = dialect.columns
    if "vcf_sample" in columns:
        if not any("ES" in row[columns["vcf_format"]] for row in header.sample if len(row) > 9):
            raise FedqError("this VCF has no ES field", 'For genotypes, use kind = "gwas".')
        return dialect

    def best(choices: tuple[tuple[str, ...], ...], lack: str) -> set[str]:
        """The roles to leave out: all but the first choice that has any values."""
        there = [roles for roles in choices if columns.keys() >= set(roles)]
        if not there:
            raise FedqError(lack)
        rows = [row for row in header.sample if len(row) == len(header.headings)]
        filled = (r for r in there if any(row[columns[r[0]]] not in (*MISSING, "") for row in rows))
        return {role for roles in choices for role in roles} - set(next(filled, there[0]))

    unused = best((("beta",), ("odds_ratio",)), "no column is known to be `beta` or `odds_ratio`")
    unused |= best(_ERRORS, "no column is known to be the `standard_error`, or to give it")
    if "n" in columns or not columns.keys() >= {"cases", "controls"}:
        unused |= {"cases", "controls"}
    if "frequency" in columns:
        unused |= {"maf"}
    if not (has_bim or "other" in columns or "reference" in columns):
        raise FedqError(
            "no column is known to be the `other` allele, and variants are matched on both",
            'In a file named as this one plus .columns.toml, name it as other = "A2", or name '
            'the PLINK file that has it as bim = "cohort.bim".',
        )
    if "name" not in columns and not columns.keys() >= {"chromosome", "position"}:
        raise FedqError("no columns are known to be the `chromosome` and `position`, or the `name`")
    return Dialect(dialect.name, {r: at for r, at in columns.items() if r not in unused})


def _blocks(path: Path, header: Header, dialect: Dialect) -> Iterator[pl.DataFrame]:
    types: dict[int, pl.DataType] = {}
    for role, at in dialect.columns.items():
        number = pl.Int64() if role == "position" else pl.Float64()
        types[at] = (
            pl.Categorical() if role in _LABELS else pl.String() if role in _TEXTS else number
        )
    rows = 0
    for block in read_blocks(path, header, types):
        if (rows := rows + block.height) > MAX_VARIANTS:
            raise FedqError(f"{path} has over {MAX_VARIANTS:,} rows.", "Filter it first.")
        roles = {role: pl.col(str(at)) for role, at in dialect.columns.items()}
        block = block.select("line", "ragged", **roles)
        if "vcf_sample" in roles:
            block = _unpack_vcf(block)
        yield _standardise(_typed(block))


def _unpack_vcf(block: pl.DataFrame) -> pl.DataFrame:
    """Each row's FORMAT says where its fields are."""
    layouts = {text: text.split(":") for text in block["vcf_format"].drop_nulls().unique()}
    fields, columns = block["vcf_sample"].str.split(":").list, {}
    for role, key in _VCF_FIELDS.items():
        places = {text: keys.index(key) for text, keys in layouts.items() if key in keys}
        at = block["vcf_format"].replace_strict(places, default=None, return_dtype=pl.Int64)
        columns[role] = fields.get(at, null_on_oob=True)
    return block.drop("vcf_format", "vcf_sample").with_columns(**columns)


def _typed(block: pl.DataFrame) -> pl.DataFrame:
    """Gives types to an irregular block's text."""
    texts = [name for name, kind in block.schema.items() if kind == pl.String and name != "name"]
    if not texts:
        return block
    reals = [name for name in texts if name not in (*_LABELS, *_COUNTS)]
    commas, points = (
        sum(block[name].str.contains(mark, literal=True).sum() for name in reals) for mark in ",."
    )
    decimal, grouping = (",", ".") if commas > points else (".", ",")
    marks, columns = f"[{grouping}'’\\s]", []
    for name in texts:
        text = pl.col(name)
        if name in _LABELS:
            columns.append(text.cast(pl.Categorical))
            continue
        grouped = text.str.contains(
            rf"^[-+−]?[1-9]\d{{0,2}}(?:{marks}\d{{3}})+(?:[{decimal}]\d+)?$"
        )
        text = pl.when(grouped).then(text.str.replace_all(marks, "")).otherwise(text)
        number = text.str.replace_many([decimal, "−"], [".", "-"]).cast(pl.Float64, strict=False)
        if name == "position":
            # R writes 100000 as 1e+05, but 1.23457E+08 is what a spreadsheet left of a position.
            exact = (number % 1 == 0) & ~text.str.contains(r"\d{2}E")
            number = pl.when(exact).then(number).cast(pl.Int64, strict=False)
        else:
            # Infinity gets the row dropped. As a mere gap it would slip past the filters.
            absent = text.is_null() | text.str.contains(r"(?i)^(?:#?n/?a|null|none|[-.?])$")
            number = pl.when(~absent).then(number.fill_null(math.inf))
        columns.append(number.alias(name))
    return block.with_columns(columns)


def _standardise(block: pl.DataFrame) -> pl.DataFrame:
    has = set(block.columns)
    name = pl.col("name") if "name" in has else pl.lit(None, pl.String)
    columns = {"name": name, "fault": _faults(has), **_alleles(has)}
    if has >= {"chromosome", "position"}:
        columns |= {role: pl.col(role) for role in ("chromosome", "position")}
    else:
        place = name.str.extract_groups(r"^(?i:chr)?(\d+|[XY]|MT?)[:_](\d{1,9})(?:$|\D)").struct
        columns["chromosome"] = place.field("1").cast(pl.Categorical)
        columns["position"] = place.field("2").cast(pl.Int64)
    columns["position"] = columns["position"].cast(pl.Int32, strict=False)
    columns["beta"] = pl.col("beta") if "beta" in has else pl.col("odds_ratio").log()
    columns["standard_error"] = _standard_error(block, columns["beta"])
    if "cases" in has:
        columns["n"] = pl.col("cases") + pl.col("controls")
    columns = {
        role: pl.col(role) for role in ("frequency", "maf", "n", "info") if role in has
    } | columns
    return block.select("line", **columns)


def _alleles(has: set[str]) -> dict[str, pl.Expr]:
    columns = {"effect": pl.col("effect"), "other": pl.lit(None, pl.Categorical)}
    if "reference" in has:
        effect, reference = pl.col("effect"), pl.col("reference")
        # GWAS-SSF says which of the two is the reference, as EA or OA.
        same = (effect == reference) | (reference == "EA")
        alternate = pl.col("alternate") if "alternate" in has else columns["other"]
        columns["other"] = pl.when(same).then(alternate).otherwise("reference")
        columns["effect_is_reference"] = same
        if "alternate_frequency" in has:
            stated = pl.col("alternate_frequency")
            columns["frequency"] = pl.when(same).then(1 - stated).otherwise(stated)
    if "other" in has:
        columns["other"] = pl.col("other")
    return columns


def _faults(has: set[str]) -> pl.Expr:
    checks = [(pl.col("ragged"), Fault.WRONG_FIELD_COUNT)]
    if "test" in has:
        additive = pl.col("test").is_in(["ADD", "add", "Add"])
        checks.append((~additive.fill_null(False), Fault.NOT_ADDITIVE))
    if "failure" in has:
        failed = (
            pl.col("failure").cast(pl.String).str.contains("FAIL|UNFINISHED|INVALID|SEPARATION")
        )
        checks.append((failed, Fault.FAILED_TEST))
    found = (pl.when(wrong).then(pl.lit(fault.value, pl.UInt8)) for wrong, fault in checks)
    return pl.coalesce(*found, pl.lit(0, pl.UInt8))


def _standard_error(block: pl.DataFrame, beta: pl.Expr) -> pl.Expr:
    if "standard_error" in block.columns:
        return pl.col("standard_error")
    if "z" in block.columns:
        return (beta / pl.col("z")).abs()
    if "ci_lower" in block.columns:
        lower, upper = pl.col("ci_lower"), pl.col("ci_upper")
        width = upper - lower if "beta" in block.columns else (upper / lower).log()
        return width / (2 * NormalDist().inv_cdf(0.975))
    from scipy.special import ndtri_exp

    # PLINK 2 and REGENIE both call -log10 p LOG10P, and a true logarithm is never positive.
    log_p = (
        block["p"].log() if "p" in block.columns else block["neg_log_10_p"].abs() * -math.log(10)
    )
    z = -ndtri_exp(np.where((logs := log_p.to_numpy()) < 0, logs, np.nan) - math.log(2))
    return beta.abs() / pl.Series(z)


def _alleles_from_bim(table: pl.DataFrame, path: Path) -> pl.DataFrame:
    header = Header(["chromosome", "name", "cM", "position", "first", "second"], " ", 0, [])
    blocks = read_blocks(path, header, dict.fromkeys((1, 4, 5), pl.String()))
    alleles = pl.concat(blocks).select(name="1", first="4", second="5").unique("name", keep="none")
    effect = pl.col("effect").cast(pl.String)
    other = (
        pl.when(effect == pl.col("first"))
        .then("second")
        .when(effect == pl.col("second"))
        .then("first")
        .cast(pl.Categorical)
    )
    joined = table.join(alleles, on="name", how="left", maintain_order="left")
    return joined.with_columns(other=other).drop("first", "second")


def _stack(blocks: Iterator[pl.DataFrame]) -> pl.DataFrame:
    """Real numbers go end to end as they come, so that NumPy needs no second copy of them."""
    reals: defaultdict[str, bytearray] = defaultdict(bytearray)
    rest = []
    for block in blocks:
        for column in block.select(pl.col(pl.Float64)):
            reals[column.name].extend(column.to_numpy().data)
        rest.append(block.drop(reals))
    stacked = {name: np.frombuffer(raw) for name, raw in reals.items()}
    return pl.concat(rest, rechunk=False).hstack(pl.DataFrame(stacked))
