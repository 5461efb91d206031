"""A folder's one genotype set: PLINK bed, PLINK 2 pgen or VCF, streamed in blocks.

    genotypes = open_genotypes(folder)
    variants = genotypes.variants()
    for block in genotypes.blocks(rows):
        block.dosages()  # variants x people; copies of the effect allele; NaN if missing

Memory holds one block, however large the file is.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.errors import FedqError, MissingExtraError
from fedq.gwas.genotypes.blocks import Block
from fedq.gwas.genotypes.plink import open_bed, open_pgen, read_people, read_variants
from fedq.gwas.variants import Rows

# Genotypes in a block: few enough that its decoded values stay in the processor's cache.
BLOCK_GENOTYPES = 1 << 18
MIN_BLOCK_VARIANTS = 8
SUFFIXES = (".bed", ".pgen", ".vcf", ".vcf.gz", ".vcf.bgz", ".bcf")


@dataclass(frozen=True)
class Genotypes:
    # The main file first.
    files: tuple[Path, ...]
    # In file order: `family` (or null), `id`, and `male` (null where unknown).
    people: pl.DataFrame
    count: int
    # In the columns of `identify`, with a row for each alternative allele. `effect` is counted.
    variants: Callable[[], pl.DataFrame]
    read: Callable[[Rows], Block]

    @property
    def path(self) -> Path:
        return self.files[0]

    @cached_property
    def ids(self) -> list[str]:
        return self.people["id"].to_list()

    def blocks(self, rows: NDArray[np.integer] | None = None, scale: int = 1) -> Iterator[Block]:
        """These rows of `variants()`, or all, in the order given. `scale` enlarges the blocks."""
        rows = np.arange(self.count) if rows is None else rows
        size = max(BLOCK_GENOTYPES * scale // self.people.height, MIN_BLOCK_VARIANTS)
        for start in range(0, len(rows), size):
            yield self.read(rows[start : start + size].astype(np.int64))


def open_genotypes(folder: Path, cache: Path | None = None) -> Genotypes:
    """A VCF is converted once, into `cache` or else into a temporary folder."""
    path = _the_set(folder)
    if path.suffix.lower() == ".bed":
        named, listed = _beside(path, ".fam"), _beside(path, ".bim")
        people = read_people(named)
        count, read = open_bed(path, people.height)
    elif path.suffix.lower() == ".pgen":
        people = read_people(named := _beside(path, ".psam", ".fam"))
        listed = _beside(path, ".pvar", ".pvar.zst", ".bim")
        count, read = open_pgen(path, listed, people.height)
    else:
        return _open_vcf(path, cache)

    def variants() -> pl.DataFrame:
        table = read_variants(listed)
        if table.height != count:
            raise FedqError(
                f"{listed} lists {table.height:,} variants, but {path.name} holds {count:,}.",
                "The files of a set must come from one export. Copy or export them again.",
            )
        return table

    return Genotypes((path, listed, named), people, count, variants, read)


def _open_vcf(path: Path, cache: Path | None) -> Genotypes:
    try:
        from fedq.gwas.genotypes.vcf import Converted
    except ModuleNotFoundError:
        raise MissingExtraError.naming("genotypes", "Reading a VCF") from None
    converted = Converted(path, cache or tempfile.TemporaryDirectory(prefix="fedq-"))
    return Genotypes((path,), converted.people, converted.count, converted.variants, converted.read)


def _the_set(folder: Path) -> Path:
    remedy = "Give a folder with one set: .bed, .bim and .fam; .pgen, .pvar and .psam; or a VCF."
    if not folder.is_dir():
        raise FedqError(f"{folder} is not a folder.", remedy)
    visible = (file for file in sorted(folder.iterdir()) if not file.name.startswith("."))
    found = [file for file in visible if file.name.lower().endswith(SUFFIXES)]
    if not found:
        raise FedqError(f"{folder} holds no genotypes.", remedy)
    if len(found) > 1:
        raise FedqError(
            f"{folder} holds {len(found)} genotype sets, {found[0].name} and {found[1].name} "
            "among them.",
            "Keep one there. Sets for separate chromosomes join with `plink2 --pmerge-list`.",
        )
    return found[0]


def _beside(path: Path, *suffixes: str) -> Path:
    for suffix in suffixes:
        for spelling in (suffix, suffix.upper()):
            if (companion := path.with_name(path.stem + spelling)).is_file():
                return companion
    raise FedqError(
        f"{path} has no {path.stem}{suffixes[0]} beside it.", "Copy all three files of the set."
    )
