import gzip
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedq.errors import FedqError
from fedq.gwas.check import describe_sumstats
from fedq.gwas.meta.screening import screen
from fedq.gwas.settings import MetaTask
from fedq.gwas.sumstats import delimited
from fedq.gwas.sumstats.carriers import Floors
from fedq.gwas.sumstats.reader import mapping_path, read_sumstats
from support.command import fedq

CLEAN = """SNP,CHR,BP,A1,A2,EAF,BETA,SE,N
rs1,1,100000,A,G,0.2,-0.5,0.25,1500
rs2,X,2345,C,T,0.3,0.125,0.5,1500
"""


@pytest.fixture
def read(tmp_path):
    def read(content, mapping=None, **options):
        path = tmp_path / "cohort"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        if mapping:
            mapping_path(path).write_text(mapping)
        return read_sumstats(path, **options).table

    return read


def screened(table):
    return screen(table, Floors(), MetaTask(), False)


def usable(file):
    return file.table[sorted(screen(file.table, file.floors, MetaTask(), False).variants.rows)]


@pytest.mark.parametrize(
    "text",
    [
        "SNP CHR BP A1 A2 FRQ BETA SE\nrs1 1 9 C A .2 .5 .25",
        "MarkerName Allele1 Allele2 Freq1 Effect StdErr\nrs1 c a .2 .5 .25",
        "CHR SNP POS A1 A2 N AF1 BETA SE P\n1 rs1 9 C A 100 .2 .5 .25 .05",
        "CHR POS Allele1 Allele2 AF_Allele2 BETA SE\n1 9 A C .2 .5 .25",
        "CHROM GENPOS ID ALLELE0 ALLELE1 A1FREQ BETA SE\n1 9 rs1 A C .2 .5 .25",
        "SNP CHR BP GENPOS ALLELE1 ALLELE0 A1FREQ BETA SE\nrs1 1 9 0.1 C A .2 .5 .25",
        "#CHROM POS ID REF ALT A1 A1_FREQ BETA SE\n1 9 rs1 C A C .2 .5 .25",
        "#CHROM POS ID REF ALT A1 A1_FREQ BETA SE\n1 9 rs1 A C C .2 .5 .25",
        "#CHROM POS ID REF ALT A1 OMITTED A1_FREQ BETA SE\n1 9 rs1 C A C A .2 .5 .25",
        "chr pos ref alt ea af_alt beta se\n1 9 C A C .8 .5 .25",
        "#chrom pos ref alt af_alt beta sebeta\n1 9 A C .2 .5 .25",
        "rsid a1 a2 effect_allele eaf beta se\nrs1 A C C .2 .5 .25",
        "rsid other_allele effect_allele eaf beta se\nrs1 A C .2 .5 .25",
        "SNP A1 A2 EAF OR SE\nrs1 C A .2 1.6487213 .25",
        "SNP A1 A2 EAF BETA OR SE\nrs1 C A .2 NA 1.6487213 .25",
        "SNP A1 A2 EAF BETA Z\nrs1 C A .2 .5 2",
        "SNP A1 A2 EAF BETA SE P\nrs1 C A .2 .5 NA .04550026",
        "SNP A1 A2 EAF BETA LOG10P\nrs1 C A .2 .5 1.3419861",
        "SNP A1 A2 EAF OR L95 U95\nrs1 C A .2 1.6487213 1.0100593 2.6912101",
        "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT t\n1 9 . A C . . . AF:SE:ES .2:.25:.5",
    ],
)
def test_every_dialect_gives_the_same_effect_of_c(read, text):
    row = read(text)["effect", "other", "frequency", "beta", "standard_error"].row(0)
    assert (row[0] + row[1]).upper() == "CA"
    assert row[2:] == pytest.approx((0.2, 0.5, 0.25), rel=1e-5)


def quoted(text):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines())


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.replace(",", gap) for gap in ("\t", " ", ";", "|", ", ", "   ", " \t")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "  ").replace("\n", " \r\n  "),
        CLEAN.replace("\n", "\n\n,,,,,,,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("0\n", "0,\n"),
        CLEAN.strip(),
        "\ufeff" + CLEAN,
        "Results by SNP, 2024\n\n# a comment\n" + CLEAN,
        CLEAN.replace("SNP,CHR,BP", "snp,Chr,b.p."),
        CLEAN.replace("100000", "1e+05").replace("2345", "2345.0"),
        CLEAN.replace("100000", '"100,000"').replace("1500", '"1,500"'),
        CLEAN.replace(",", ";").replace(".", ",").replace("1500", "1.500").replace("-", "−"),
        CLEAN.replace("rs1", "1,rs1").replace("rs2", "2,rs2"),
        quoted(CLEAN),
        quoted(CLEAN).replace(",", " "),
        gzip.compress(CLEAN.encode()[:50], mtime=0) + gzip.compress(CLEAN.encode()[50:], mtime=0),
    ],
)
def test_a_file_as_people_save_it(read, saved):
    assert read(saved).drop("line").rows() == read(CLEAN).drop("line").rows()


def test_blocks_keep_rows_whole_and_lines_numbered(read, monkeypatch):
    text = CLEAN + "".join(
        f"rs{n},2,{n},A,G,0.2,0.5,0.25,1500\n" + "\n" * (n == 9) for n in range(3, 30)
    )
    whole = read(text)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 100)
    assert read(text).rows() == whole.rows()
    assert whole["line"].to_list() == [*range(2, 11), *range(12, 32)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("rs3,1,5,A,G,0.2,NA,0.1,900", "bad_effect"),
        ("rs3,1,5,A,G,0.2,big,0.1,900", "bad_effect"),
        ("rs3,1,5,A,G,0.2,inf,0.1,900", "bad_effect"),
        ("rs3,1,5,A,G,0.2,1e30,0.1,900", "bad_effect"),
        ("rs3,1,5,A,G,0.2,0.1,-0.1,900", "bad_standard_error"),
        ("rs3,1,5,A,G,0.2,0.1,,900", "bad_standard_error"),
        ("rs3,1,5,A,G,1.2,0.1,0.1,900", "bad_frequency"),
        ("rs3,1,5,A,G,<0.001,0.1,0.1,900", "bad_frequency"),
        ("rs3,1,5,A,G,0.2,0.1,0.1,-9", "bad_sample_size"),
        ("rs3,0,5,A,G,0.2,0.1,0.1,900", "bad_chromosome"),
        ("rs3,1,1.23457E+08,A,G,0.2,0.1,0.1,900", "bad_position"),
        ("rs3,1,4294967301,A,G,0.2,0.1,0.1,900", "bad_position"),
        ("rs3,1,5,A,a,0.2,0.1,0.1,900", "bad_alleles"),
        ("rs3,1,5,A,0,0.2,0.1,0.1,900", "bad_alleles"),
        ("rs3,1,5,A,G,0.2,0.1,0.1", "wrong_field_count"),
        ("rs3,1,5,A,G,0.2,0,1,0.1,900", "wrong_field_count"),
    ],
)
def test_a_bad_row_is_dropped_alone(read, row, reason):
    found = screened(read(CLEAN + row))
    assert (len(found.variants), found.dropped) == (2, {reason: 1})


def test_only_additive_tests_that_converged_are_kept(read):
    rows = ("1 ADD .", "1 SEX .", "2 ADD UNFINISHED")
    text = "#CHROM REF ALT A1 BETA SE POS TEST ERRCODE\n" + "\n".join(
        f"1 A C C 1 1 {r}" for r in rows
    )
    assert screened(read(text)).dropped == {"not_additive": 1, "failed_test": 1}


def test_an_indel_is_known_by_its_reference_allele(read):
    texts = (
        "#CHROM POS REF ALT A1 BETA SE\n1 9 G GT G 1 1",
        "chr pos effect_allele other_allele ref_allele beta se\n1 9 G GT EA 1 1",
        "CHR BP A1 A2 BETA SE\n1 9 GT G 1 1",
        "CHR BP A1 A2 BETA SE\n1 9 G GT 1 1",
    )
    found = [screened(read(text)).variants for text in texts]
    assert [each.keys[0] == found[0].keys[0] for each in found] == [True, True, True, False]
    assert [each.flipped[0] for each in found[:3]] == [True, True, False]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("SNP A1 A2 BETA SE\n", "no rows"),
        ("SNP X Y BETA SE\nrs1 A C 1 1", "`effect` allele"),
        ("SNP reference_allele other_allele BETA SE\nrs1 A C 1 1", "may or may not be"),
        ("SNP A1 A2 BETA Effect SE\nrs1 A C 1 1 1", "`BETA` and `Effect`"),
        ("SNP REF ALT A1 AF BETA SE\nrs1 A C A .1 1 1", "alternate_frequency"),
        ("SNP A1 BETA SE\nrs1 A 1 1", "`other` allele"),
        ("SNP A1 A2 Z\nrs1 A C 1", "`beta` or `odds_ratio`"),
        ("SNP A1 A2 BETA\nrs1 A C 1", "`standard_error`"),
        ("SNP A1 A2 BETA SE P\nrs1 A C 1 1", "6 fields, but the rows have 5"),
        ("#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT s\n1 9 . A C . . . GT 0/1", "no ES"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "unfinished gzip"),
        pytest.param("x" * (2 << 20), "line over the limit", id="long line"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(FedqError, match=cause):
        read(content)


SAMPLES = (
    CLEAN,
    CLEAN.replace(",", "  "),
    "#CHROM\tPOS\tID\tREF\tALT\tA1\tTEST\tOR\tP\tERRCODE\n1\t9\trs1\tA\tC\tC\tADD\t1.2\t.04\t.\n",
    "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tldl\n"
    "1\t9\trs1\tA\tC\t.\t.\t.\tES:SE:AF\t.5:.25:.2\n",
    "SNP;EA;NEA;OR;L95;U95\n1:9:A:C;C;A;1,2;1,1;1,4\n",
)
PIECES = st.binary(max_size=3) | st.sampled_from(
    [*b'" , ; : # NA - inf 1e999 1e-320 99999999999999999999 BETA A1'.split(), b"\n", b"\t", b"\r"]
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(SAMPLES), st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path, text, data):
    content = bytearray(text.encode())
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.integers(0, 4))] = data.draw(PIECES)
    (path := tmp_path / "cohort").write_bytes(content)
    try:
        assert "Usable variants" in describe_sumstats(path, MetaTask(), tmp_path / "dropped.tsv")
    except FedqError as error:
        assert str(path) in str(error)


def test_a_mapping_names_the_columns(read):
    mapping = 'effect = "A2"\nother = "A1"\nbeta = "slope"'
    assert read("SNP A1 A2 slope SE\nrs1 A C 3 1", mapping)["effect", "other", "beta"].row(0) == (
        "C",
        "A",
        3,
    )
    with pytest.raises(FedqError, match="no such column"):
        read(CLEAN, mapping)


def test_odds_ratios_under_a_betas_heading_need_a_decision(read):
    def text(effects):
        return "SNP A1 A2 Effect SE\n" + "".join(f"rs1 A C {each} 0.1\n" for each in effects)

    ratios = [0.8, 0.95, 1.05, 1.2] * 5
    with pytest.raises(FedqError, match='odds_ratio = "Effect"'):
        read(text(ratios))
    assert read(text([0.01, 0.02, 0.03, 1.2] * 5)).height == 20
    assert read(text([*ratios, -0.1])).height == 21
    assert read(text(ratios), 'odds_ratio = "Effect"')["beta"][0] == pytest.approx(math.log(0.8))
    assert read(text(ratios), 'beta = "Effect"')["beta"][0] == 0.8


def test_plinks_other_allele_comes_from_the_bim(read, tmp_path):
    (tmp_path / "c.bim").write_text("1\trs1\t0\t9\tC\tA\n1\trs2\t0\t10\tG\tT\n")
    text = " CHR SNP BP A1 TEST NMISS BETA STAT\n 1 rs2 10 T ADD 90 1 4\n 1 rs1 9 C ADD 90 1 2\n"
    assert read(text, 'bim = "c.bim"')["other", "standard_error"].rows() == [
        ("G", 0.25),
        ("A", 0.5),
    ]


def test_only_offered_columns_are_read(read):
    assert "n" not in read(CLEAN, offered={"SNP", "A1", "A2", "BETA", "SE"}).columns


@pytest.mark.parametrize(
    ("name", "count", "effect", "other", "beta"),
    [
        ("ALSvcf.vcf", 99, "A", "G", 0.0312),
        ("bolt.stats", 160, "D", "d", 0.218023),
        ("demo.CASE.glm.logistic", 400, "D", "d", math.log(1.59106)),
        ("demo.PHENO.glm.linear", 400, "D", "d", 0.0014312),
        ("demo_PHENO.regenie", 400, "d", "D", 0.0173087),
        ("empty_stderr_GCST01.h.tsv", 1, "G", "A", 0.1),
        ("finngen_R9_AB1_ACTINOMYCOSIS.gz", 10, "A", "G", -0.379548),
        ("firth_Y1.regenie", 1000, "1", "2", 0.0775674),
        ("gwas_ssf_0000123.tsv", 5, "A", "G", -0.016619),
        ("gwaslab_dirty.tsv", 42, "A", "G", 0.0603),
        ("new_format_GCST90293086.h.tsv.gz", 999, "G", "A", 0.0337379),
        ("old_format_GCST006090.h.tsv.gz", 998, "A", "G", -0.06619),
        ("p19.assoc", 1119, "A", "C", math.log(1.18)),
        ("saige_old.txt", 9, "C", "A", -0.03888305),
        ("saige_v1.txt", 7, "C", "A", -0.151416),
    ],
)
def test_files_that_real_tools_wrote(real_data, name, count, effect, other, beta):
    table = usable(read_sumstats(real_data / "sumstats" / name))
    assert table.height == count
    assert table["effect", "other", "beta"].row(0) == (effect, other, pytest.approx(beta))


def test_check_will_not_write_over_the_data(tmp_path):
    (path := tmp_path / "cohort.csv").write_text(CLEAN)
    assert "overwrite" in fedq("gwas", "check", path, "--dropped", path, ok=False).stderr
    assert path.read_text() == CLEAN
