"""A VCF, converted once into rows of equal width, because a study reads it many times."""

import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cyvcf2
import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.gwas.genotypes.blocks import Block, Calls, Dosages, pack, read_rows
from fedq.gwas.genotypes.plink import read_variants
from fedq.gwas.genotypes.progress import Progress
from fedq.gwas.variants import Rows
from fedq.protocol.identity import digest

FORMAT = 1
# Dosages are stored in steps of 1/16384, as PLINK 2 stores them.
_STEPS, _MISSING = 16384, 65535


class Converted:
    def __init__(self, path: Path, cache: Path | TemporaryDirectory[str]) -> None:
        self._path, self._cache = path, cache  # A temporary folder lasts while it is held.
        try:
            # Its warnings quote the file's contents.
            cyvcf2.cyvcf2.set_htslib_log_level(0)
            source = cyvcf2.VCF(str(path))
        except Exception:  # cyvcf2 raises nothing narrower.
            raise FedqError(f"{path} is not a VCF, or its header is damaged.") from None
        if not source.samples:
            raise FedqError(f"{path} has no sample columns, so it holds no genotypes.")
        self.people = pl.DataFrame({"id": source.samples}).select(
            family=pl.lit(None, pl.String), id="id", male=pl.lit(None, pl.Boolean)
        )
        self._imputed = any(h.type == "FORMAT" and h["ID"] == "DS" for h in source.header_iter())
        self._width = 2 * self.people.height if self._imputed else -(-self.people.height // 4)
        state = path.stat()
        stamp = f"{FORMAT} {path.resolve()} {state.st_size} {state.st_mtime_ns}".encode()
        folder = self._cache if isinstance(self._cache, Path) else Path(self._cache.name)
        self._rows = folder / f"vcf-{digest('vcf', stamp).hex()[:16]}.rows"
        self._listed = self._rows.with_suffix(".pvar")
        if not self._rows.exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._convert(source)
        source.close()
        self.count = self._rows.stat().st_size // self._width

    def variants(self) -> pl.DataFrame:
        return read_variants(self._listed)

    def read(self, rows: Rows) -> Block:
        raw = read_rows(self._rows, 0, self._width, rows)
        if not self._imputed:
            return Calls(raw, self.people.height)
        steps = raw.view("<u2")
        return Dosages(np.where(steps == _MISSING, np.nan, steps / _STEPS))

    def _convert(self, source: Any) -> None:
        partial = self._rows.with_suffix(".partial")
        progress = Progress("converting the VCF", None)
        with partial.open("wb") as rows, self._listed.open("w", encoding="utf-8") as listed:
            listed.write("#CHROM\tPOS\tID\tREF\tALT\n")
            for number, record in enumerate(self._records(source), 1):
                name = (record.ID or ".").split()[0]
                for allele, row in zip(record.ALT, self._encode(record, number), strict=False):
                    listed.write(f"{record.CHROM}\t{record.POS}\t{name}\t{record.REF}\t{allele}\n")
                    rows.write(row.data)
                progress.advance(1)
            if not rows.tell():
                raise FedqError(f"{self._path} holds no variants.")
            for file in (listed, rows):
                file.flush()
                os.fsync(file.fileno())
        partial.replace(self._rows)

    def _records(self, source: Any) -> Iterator[Any]:
        done = 0
        try:
            for done, record in enumerate(source, 1):  # noqa: B007
                yield record
        except Exception:
            raise self._damaged(done + 1, "is damaged or cut short") from None

    def _encode(self, record: Any, number: int) -> NDArray[Any]:
        """A row for each alternative allele. A haploid call counts twice, as in a bed file."""
        people, alternatives = self.people.height, len(record.ALT)
        copies, haploid = np.full((alternatives, people), 3), np.zeros(people, bool)
        if "GT" in record.FORMAT:
            alleles = record.genotype.array()[:, :-1]
            if alleles.shape[1] > 2:
                raise self._damaged(number, "has more than two alleles for a person")
            haploid = (alleles[:, -1] == -2) | (alleles.shape[1] == 1)
            first, second = alleles[:, 0], np.where(haploid, alleles[:, 0], alleles[:, -1])
            counted = np.arange(1, alternatives + 1)[:, None]
            both = (first == counted).astype(np.int64) + (second == counted)
            copies = np.where((first < 0) | (second < 0), 3, both)
        if not self._imputed:
            return pack(copies)
        dosages = np.where(copies == 3, np.nan, copies)
        given = record.format("DS") if "DS" in record.FORMAT else None
        # Where everyone's is missing, htslib gives one column, however many alleles there are.
        if given is not None and alternatives and not _all_missing(given):
            if given.dtype.kind != "f" or given.shape[1] != alternatives:
                raise self._damaged(number, "lacks a Float DS for each alternative allele")
            # Some tools write a haploid dosage from 0 to 1, and some from 0 to 2.
            doubled = haploid & ~(given[haploid] > 1.01).any()
            dosages = np.where(np.isnan(given.T), dosages, given.T * (1 + doubled))
            if (np.abs(dosages - 1) > 1.01).any():
                raise self._damaged(number, "has a dosage outside 0 to 2")
        steps = np.rint(dosages.clip(0, 2) * _STEPS)
        return np.where(np.isnan(steps), _MISSING, steps).astype("<u2", order="C")

    def _damaged(self, number: int, fault: str) -> FedqError:
        return FedqError(
            f"{self._path}: record {number:,} {fault}.", "Export it again, or remove that record."
        )


def _all_missing(given: NDArray[Any]) -> bool:
    return given.dtype.kind == "f" and bool(np.isnan(given).all())
