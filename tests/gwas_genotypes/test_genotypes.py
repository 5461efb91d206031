import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedq.errors import FedqError
from fedq.gwas.genotypes.blocks import Calls, Dosages, pack
from fedq.gwas.genotypes.sets import open_genotypes

NAN = np.nan
HEADER = """##fileformat=VCFv4.3
##contig=<ID=1>
##contig=<ID=X>
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
{}#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c
"""
DS = '##FORMAT=<ID=DS,Number=A,Type=Float,Description="">\n'
CALLS = """1 10 rs1 A G . . . GT 0/1 1|1 ./.
1 20 . C A,T . . . GT 1/2 2/2 0/0
X 30 rs3 G T . . . GT 1 0/1 0
"""


def everything(folder, **more):
    genotypes = open_genotypes(folder, **more)
    return genotypes, np.vstack([block.dosages() for block in genotypes.blocks()])


def write_vcf(folder, records, formats=""):
    folder.mkdir(exist_ok=True)
    (folder / "g.vcf").write_text((HEADER.format(formats) + records).replace(" ", "\t"))
    return folder


@pytest.fixture
def bed(tmp_path):
    (tmp_path / "g.bed").write_bytes(b"\x6c\x1b\x01" + bytes([0b011011, 0b101100]))
    (tmp_path / "g.bim").write_text("1\trs1\t0\t100000\tA\tG\n23\trs2\t0\t7\tT\tC\n")
    (tmp_path / "g.fam").write_text("f a 0 0 1 -9\nf b 0 0 2 -9\ng 007 0 0 0 -9\n")
    return tmp_path


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\t", "  ").replace("\n", " \n\n"),
        lambda text: text.replace("100000", "1e+05").rstrip(),
    ],
)
def test_a_bed_set_however_its_lists_are_saved(bed, save):
    for name in ("g.bim", "g.fam"):
        (bed / name).write_bytes(save((bed / name).read_text()).encode())
    genotypes, dosages = everything(bed)
    np.testing.assert_array_equal(dosages, [[0, 1, NAN], [2, 0, 1]])
    assert genotypes.people.rows() == [("f", "a", True), ("f", "b", False), ("g", "007", None)]
    assert genotypes.variants().rows() == [
        ("1", 100000, "rs1", "G", "A"),
        ("23", 7, "rs2", "C", "T"),
    ]


def test_a_header_in_a_fam_file_is_nobody(bed):
    (bed / "g.fam").write_text("fid iid pat mat sex y\n" + (bed / "g.fam").read_text())
    assert open_genotypes(bed).ids == ["a", "b", "007"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("g.bed", b"\x6c\x1b\x00\x00\x00", "not a variant-major"),
        ("g.bed", b"\x6c\x1b\x01\x00", "lists 2 variants, but g.bed holds 1"),
        ("g.bim", b"1 rs1 0 5 A G\n1 rs2 0 x A G\n", "line 2, has no number"),
        ("g.bim", b"1 rs1 0 5 A G\n1 rs2 0 6 A\n", "line 2, lacks an allele"),
        ("g.fam", b"", "is empty"),
        ("g.fam", b"\xff\xfe\x00", "not UTF-8"),
        ("g.fam", b"f a\n" * 9, "does not fit 9 people"),
        ("g.fam", b"f a\nf b\n", "does not fit 2 people"),
        ("g.bed", b"\x6c\x1b\x01", "holds 0"),
        ("h.pgen", b"", "2 genotype sets"),
    ],
)
def test_a_broken_set_is_named(bed, name, content, cause):
    (bed / name).write_bytes(content)
    with pytest.raises(FedqError, match=cause):
        open_genotypes(bed).variants()


@given(st.data(), st.integers(1, 70))
def test_packed_calls_and_dosages_agree(data, people):
    copies = data.draw(arrays(np.int8, (3, people), elements=st.integers(0, 3)))
    chosen, means = data.draw(arrays(bool, people)), np.array([0.1, 1, 1.7])
    calls, plain = Calls(pack(copies), people), Dosages(np.where(copies == 3, NAN, copies))
    np.testing.assert_array_equal(calls.dosages(), plain.dosages())
    np.testing.assert_array_equal(calls.centred(means, -means), plain.centred(means, -means))
    for ours, theirs in zip(calls.count(chosen), plain.count(chosen), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_vcf_and_pgen_split_alleles_and_double_haploid_calls(tmp_path, library, program):
    library("cyvcf2"), library("pgenlib")
    vcf = write_vcf(tmp_path / "vcf", CALLS)
    (pgen := tmp_path / "pgen").mkdir()
    convert = [program("plink2"), "--vcf", vcf / "g.vcf", "--make-pgen", "--out", pgen / "g"]
    subprocess.run(convert, check=True, capture_output=True)
    for folder in (vcf, pgen):
        genotypes, dosages = everything(folder)
        np.testing.assert_array_equal(dosages, [[1, 2, NAN], [1, 0, 0], [1, 2, 0], [2, 1, 0]])
        assert genotypes.variants()["effect"].to_list() == ["G", "A", "T", "T"]
        assert genotypes.ids == ["a", "b", "c"]


def test_vcf_dosages_come_before_calls_and_are_converted_once(tmp_path, library):
    library("cyvcf2")
    records = (
        "1 10 . A G . . . GT:DS 0/1:0.75 1/1:. ./.:.\nX 9 . A G . . . GT:DS 1:0.75 0/1:1.25 0:0\n"
    )
    folder, cache = write_vcf(tmp_path / "vcf", records, DS), tmp_path / "cache"
    np.testing.assert_array_equal(
        everything(folder, cache=cache)[1], [[0.75, 2, NAN], [1.5, 1.25, 0]]
    )
    (rows,) = cache.glob("*.rows")
    written = rows.stat().st_mtime_ns
    open_genotypes(folder, cache)
    assert rows.stat().st_mtime_ns == written


def test_dosages_are_found_in_any_header_and_may_all_be_missing(tmp_path, library):
    library("cyvcf2")
    records = "1 10 . A G . . . DS 0.75 . 0\n1 20 . C A,T . . . GT:DS 0/1:. 2/2:. 0/0:.\n"
    write_vcf(tmp_path, records, DS.replace("ID=DS,Number=A", "Number=A,ID=DS"))
    np.testing.assert_array_equal(everything(tmp_path)[1], [[0.75, NAN, 0], [1, 0, 0], [0, 2, 0]])


def test_a_damaged_vcf_record_is_named_and_not_quoted(tmp_path, library, capfd):
    library("cyvcf2")
    with pytest.raises(FedqError, match="record 4 is damaged"):
        open_genotypes(write_vcf(tmp_path, CALLS + "X 40 rs4 G T . . . GT 0/1 secret\n"))
    assert "secret" not in capfd.readouterr().err


def test_three_formats_of_hapmap_agree_with_another_reader(tmp_path, real_data, library):
    library("cyvcf2"), library("pgenlib")
    hapmap = real_data / "hapmap3"
    expected = library("bed_reader").open_bed(hapmap / "hm3.bed").read(np.s_[:, -292:]).T
    for number, pattern in enumerate(("hm3.*", "hm3_chr22.p*", "hm3_chr22.vcf.gz")):
        (folder := tmp_path / str(number)).mkdir()
        for file in hapmap.glob(pattern):
            shutil.copy(file, folder)
        np.testing.assert_array_equal(everything(folder)[1][-292:], expected)
