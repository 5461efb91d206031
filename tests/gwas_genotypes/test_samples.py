"""samples.tsv as people write it: the same people and values, or a message that says why not."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from fedq.errors import FedqError
from fedq.gwas.check import describe_genotypes
from fedq.gwas.genotypes.sets import open_genotypes
from fedq.gwas.samples.cohort import read_cohort

FIRST = np.arange(60) == 0


@pytest.fixture
def world(make_world):
    return make_world(people=60, variants=4, sites="a")


@pytest.fixture
def read(world):
    folder = world.write()["a"]

    def read(table=None, offered=None, separator="\t", **task):
        (world.samples if table is None else table).write_csv(
            folder / "samples.tsv", separator=separator, decimal_comma=separator == ";"
        )
        return read_cohort(open_genotypes(folder), world.job(**task).task, offered)

    return read


def with_first(world, column, value):
    return world.samples.with_columns(
        world.samples[column].cast(pl.String).clone().scatter(0, value)
    )


@pytest.mark.parametrize("separator", "\t, ;")
def test_people_are_joined_by_id_never_by_order(world, read, separator):
    stranger = world.samples[:1].with_columns(IID=pl.lit("stranger"))
    table = pl.concat([stranger, world.samples[:0:-1]]).rename({"IID": "#iid", "y": "Y"})
    cohort = read(table, separator=separator)
    assert_allclose(cohort.trait, world["y"][1:])
    assert cohort.left_out == {"not_genotyped": 1, "not_in_table": 1}


def test_families_tell_repeated_ids_apart(world, read):
    families, names = np.arange(60) // 2, np.arange(60) % 2 + 1
    fam = "".join(f"{f} {n} 0 0 0 -9\n" for f, n in zip(families, names, strict=True))
    (world.paths["a"] / "cohort.fam").write_text(fam)
    table = world.samples.with_columns(FID=families, IID=names)
    assert_allclose(read(table[::-1]).trait, world["y"])
    with pytest.raises(FedqError, match="several people of this ID"):
        read(table.drop("FID")[:2])


@pytest.mark.parametrize(
    ("control", "case", "task"),
    [
        ("0", "1", {}),
        ("1", "2.0", {}),
        ("No", "YES", {}),
        ("control", "Case", {}),
        ("2", "1", {"case": 1}),
        ("well", "T2D", {"case": "t2d"}),
    ],
)
def test_case_codings(world, read, control, case, task):
    coded = np.where(FIRST, "-9", np.where(world["ill"] == 2, case, control))
    cohort = read(world.samples.with_columns(y=coded), model="logistic", **task)
    assert cohort.trait.tolist() == (world["ill"] - 1)[1:].tolist()


def test_zero_is_missing_only_if_the_job_says_so_and_only_in_the_trait(world, read):
    table = with_first(world, "ill", "0").with_columns(smokes=np.arange(60) % 2)
    task = {"trait": "ill", "model": "logistic", "covariates": ["smokes"]}
    with pytest.raises(FedqError, match=r"set task\.missing"):
        read(table, **task)
    assert read(table, missing=0, **task).left_out == {"missing_trait": 1}


@pytest.mark.parametrize(
    ("cell", "task"),
    [
        ("NA", {}),
        ("", {}),
        ("-9", {}),
        ("-999.0", {}),
        ("999", {"missing": 999}),
        ("-9", {"missing": 0}),
    ],
)
def test_missing_codes(world, read, cell, task):
    assert read(with_first(world, "y", cell), **task).left_out == {"missing_trait": 1}
    cohort = read(with_first(world, "age", cell), covariates=["age"], **task)
    assert cohort.left_out == {"missing_covariate": 1}


def test_minus_nine_among_its_neighbours_needs_a_decision(world, read):
    table = world.samples.with_columns(y=np.arange(60) - 30)
    with pytest.raises(FedqError, match="row 23, column `y`: cannot tell"):
        read(table)
    assert [read(table, missing=code).size for code in ("NA", -9)] == [60, 59]


@pytest.mark.parametrize(
    ("column", "cell", "task", "cause"),
    [
        ("IID", "p1", {}, "row 2, column `IID`: this ID comes again"),
        ("IID", "P0", {}, "only in letter case or zeros"),
        ("age", "51 years", {"covariates": ["age"]}, "row 2, column `age`: expected a number"),
        ("y", "7777", {}, "row 2, column `y`: the value is so far from the others"),
        ("y", "1", {"covariates": ["bmi"]}, "has no column `bmi`"),
        ("ill", "3", {"trait": "ill", "model": "logistic"}, "3 different values"),
        ("sex", "M", {"trait": "sex", "model": "logistic"}, "unclear who the cases are"),
        ("y", "1", {"covariates": ["IID"]}, "60 terms for 60 people"),
    ],
)
def test_faults_are_named_without_the_value(world, read, column, cell, task, cause):
    with pytest.raises(FedqError, match=cause) as error:
        read(with_first(world, column, cell), **task)
    assert len(cell) < 2 or cell not in str(error.value).replace(str(world.folder), "")


def test_an_empty_covariate_is_named(world, read):
    with pytest.raises(FedqError, match="`age` is empty"):
        read(world.samples.with_columns(age=None), covariates=["age"])


def test_ids_that_match_nobody(world, read):
    with pytest.raises(FedqError, match="never by order"):
        read(world.samples.with_columns(IID=np.arange(60)))


def test_a_job_gets_only_the_offered_columns(read):
    assert read(offered=frozenset({"Y", "age"}), covariates=["age"]).size == 60
    for use in ("covariates", "site_covariates"):
        with pytest.raises(FedqError, match="policy does not offer"):
            read(offered=frozenset({"y"}), **{use: ["age"]})


def test_numbers_can_be_labels(world, read):
    table = world.samples.with_columns(batch=np.arange(60) % 3)
    cohort = read(table, covariates=["batch"], categorical=["batch"])
    assert cohort.shareable == ("batch=0", "batch=1", "batch=2")


def test_one_case_value_for_sites_coded_differently_is_refused(make_world):
    world = make_world()
    world.add(ill=world["ill"] - (world["site"] == "a"))
    world.run(trait="ill", model="logistic")
    with pytest.raises(FedqError, match="code controls and cases differently"):
        world.run(trait="ill", model="logistic", case=1)


def test_a_site_covariate_that_nobody_has_is_a_mistake(make_world):
    with pytest.raises(FedqError, match="no site has a column `bacth`"):
        make_world().run(site_covariates=["bacth"])


def test_the_check_shows_how_a_folder_is_read(world):
    world.copies[0] = 0
    job = world.job(trait="ill", model="logistic", covariates=["age"])
    text = describe_genotypes(world.write()["a"], job.task, world.folder / "dropped.tsv")
    assert (world.folder / "dropped.tsv").read_text().count("few_carriers") == 1
    assert f"{(world['ill'] == 2).sum()} cases (coded '2')" in text
    assert "Usable variants: 3 of 4\n  dropped as few_carriers: 1" in text
    frequency = f"{world.copies[1].mean() / 2:.7g}"
    assert text.splitlines()[-3].split()[-4:] == ["G", "A", frequency, "60"]
