import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedq.contract import decode
from fedq.errors import Rejected
from fedq.gwas.census.lists import KeyList, Names
from fedq.gwas.fixed_point import Scale
from fedq.gwas.significance import chi2_neg_log_10_p


@given(
    st.lists(st.floats(-1, 1), min_size=1, max_size=100),
    st.integers(-200, 200),
    st.integers(1, 250),
)
def test_a_sum_is_right_to_the_scales_resolution(fractions, top, bits):
    scale, values = Scale.spanning(top, top - bits, len(fractions)), np.ldexp(fractions, top)
    total = scale.decode(scale.encode(values).sum(axis=1, keepdims=True))[0]
    allowed = len(values) * 2.0 ** (top - bits) + np.abs(values).sum() * 2.0**-50
    assert abs(total - math.fsum(values)) <= allowed


@pytest.mark.parametrize("sites", [1, 2, 3, 4, 63, 64, 100])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_do_not_wrap(sites, sign):
    scale = Scale(10, 2, sites)
    assert scale.decode(scale.encode([sign * 1024.0]) * sites)[0] == sign * 1024 * sites


@pytest.mark.parametrize("value", [2.0**85, -(2.0**85), math.inf, math.nan])
def test_what_does_not_fit_is_refused(value):
    with pytest.raises(Rejected, match="out_of_range"):
        Scale(84, 4).encode([0, value])


@given(st.sets(st.integers(0, 2**64 - 1) | st.integers(0, 300)))
def test_keys_survive_packing(keys):
    keys = np.array(sorted(keys), np.uint64)
    assert decode(KeyList.of(keys).encode(), KeyList).keys().tolist() == keys.tolist()


NAMES = st.from_regex(r"(rs|snp|RS)?[+0]?[0-9]{1,11}[a-z]?", fullmatch=True) | st.none()


@given(st.lists(st.tuples(NAMES, st.booleans()), min_size=1))
def test_names_survive_packing(rows):
    names, wanted = zip(*rows, strict=True)
    packed = Names.of(pl.Series(names, dtype=pl.String), np.arange(len(names)))
    numbers, texts = decode(packed.encode(), Names).take(np.array(wanted))
    rest = iter(texts)
    found = [f"{packed.prefix}{number}" if number else next(rest) for number in numbers]
    assert found == [name or "" for name, want in rows if want]


def test_the_chi2_tail_is_scipys_and_does_not_underflow():
    chi2, freedom = (
        each.ravel() for each in np.meshgrid([0, 0.01, 3, 80, 900], np.arange(1, 100.0))
    )
    expected = -stats.chi2.logsf(chi2, freedom) / math.log(10)
    assert chi2_neg_log_10_p(chi2, freedom) == pytest.approx(expected, abs=1e-11)
    assert chi2_neg_log_10_p(np.array([4000.0]), np.array([2.0])) == 2000 / math.log(10)
