import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedq.protocol.encoding import Encoder, Grid, Values
from fedq.protocol.layout import Layout
from fedq.protocol.masks import Frame, Mask, MaskedSum, MaskedUpload, pairwise_masks, public_key
from fedq.protocol.transfer import BLOCK_BYTES


def masks_of(count, ticket=b"ticket"):
    secrets = {f"site-{n}": random.Random(n).randbytes(32) for n in range(count)}
    keys = {name: public_key(secret) for name, secret in secrets.items()}
    return [pairwise_masks(name, secret, keys, ticket) for name, secret in secrets.items()]


def upload_of(values, masks):
    def fill(index, words):
        words[:] = values[index : index + words.size]

    return MaskedUpload(Frame((8 * values.itemsize, values.size)), [fill], masks)


def whole(upload):
    return upload.read(0, upload.size)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 3, 4097, 70_001]), min_size=1, max_size=4).filter(any),
    bits=st.sampled_from([32, 16, 8]),
    samples=st.lists(st.integers(1, 50_000), min_size=2, max_size=5),
    span=st.sampled_from([1e-6, 1.0, 5e4]),
    dtype=st.sampled_from(["float32", "float64"]),
    blocks=st.integers(1, 40),
)
def test_a_group_sums_to_its_weighted_mean(sizes, bits, samples, span, dtype, blocks):
    rng = np.random.default_rng(0)
    layout = Layout.of({f"t{n}": np.zeros(size, dtype) for n, size in enumerate(sizes)}, {"t1"})
    grid = Grid(layout, bits, [span] * len(sizes), len(samples))
    total, mean = MaskedSum(grid.frame), 0
    for count, masks in zip(samples, masks_of(len(samples)), strict=True):
        values = (span * 0.999 * rng.uniform(-1, 1, layout.size)).astype(dtype)
        share = count / sum(samples)
        encoder = Encoder(
            grid, Values(values, layout.peaks(values)), share, 1.0, str(count).encode()
        )
        upload = MaskedUpload(grid.frame, encoder.fills, masks)
        for start in range(0, upload.size, step := blocks * BLOCK_BYTES):
            total.add(start, upload.read(start, min(start + step, upload.size)))
        mean = mean + share * values.astype(float)
    parameters, statistics, flags = total.open(len(samples))
    words = np.concatenate([parameters, statistics])
    assert not flags.any()
    for unit, where in zip(grid.units, layout.spans, strict=True):
        error = np.abs(words[where] * unit - mean[where])
        assert (error <= len(samples) * unit + 2e-7 * span).all()


@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize("value", [1.0, -1.0, 1e25, -1e25])
def test_a_sum_at_or_beyond_its_range_never_wraps(bits, value):
    layout = Layout.of({"w": np.zeros(1000, np.float32)})
    grid, values = Grid(layout, bits, [1.0], 7), np.full(1000, value, np.float32)
    total = MaskedSum(grid.frame)
    for masks in masks_of(7):
        encoder = Encoder(grid, Values(values, [abs(value)]), 1 / 7, 1.0, b"")
        total.add(0, whole(MaskedUpload(grid.frame, encoder.fills, masks)))
    words, _, flags = total.open(7)
    if bits == 32 and abs(value) > 1:
        assert words.std() > 2**30  # Noise: that group will expire.
    else:
        np.testing.assert_allclose(words * grid.units[0], np.sign(value), rtol=0.07)
    assert flags[0] == (7 if abs(value) > 1 else 0)


def test_rounding_is_unbiased_for_each_value():
    layout = Layout.of({"w": np.zeros(4, np.float32)})
    grid = Grid(layout, 8, [1.0], 3)
    values = np.array([0.0, 0.1, -0.37, 2.5], np.float32) * np.float32(grid.units[0])
    secrets = [str(number).encode() for number in range(4000)]
    roundings = [Encoder(grid, Values(values, [0]), 1, 1, each).rounding for each in secrets]
    sent = [next(rounding.sent(layout, values))[1] for rounding in roundings]
    np.testing.assert_allclose(np.mean(sent, axis=0), [0, 0.1, -0.37, 2.5], atol=0.025)
    assert not np.array(sent)[:, 0].any()


def test_a_resumed_upload_has_the_same_bytes():
    values, masks = np.arange(100_000, dtype=np.int32), masks_of(3)[1]
    first = bytes(whole(upload_of(values, masks)))
    resumed = upload_of(values, masks)
    for start in 20 * BLOCK_BYTES, 3 * BLOCK_BYTES, 0:
        assert bytes(resumed.read(start, resumed.size)) == first[start:]


@pytest.mark.parametrize("fault", ["member missing", "other ticket", "chunk lost", "chunk twice"])
def test_a_sum_with_any_mask_left_over_does_not_open(fault):
    values = np.arange(20_000, dtype=np.int32)
    masks = masks_of(3)
    if fault == "other ticket":
        masks[2] = masks_of(3, b"other")[2]
    uploads = [upload_of(values, each) for each in masks]
    total = MaskedSum(Frame((32, values.size)))
    for upload in uploads[:2]:
        total.add(0, whole(upload))
    starts = list(range(0, uploads[2].size, BLOCK_BYTES))
    chosen = {"member missing": [], "chunk lost": starts[1:], "chunk twice": [0, *starts]}
    for start in chosen.get(fault, starts):
        total.add(start, uploads[2].read(start, min(start + BLOCK_BYTES, uploads[2].size)))
    assert total.open(3) is None


def test_a_one_off_sum_opens_only_once_every_self_mask_is_removed():
    values, seeds = np.array([2**60, -5, 0]), [bytes([n]) * 32 for n in range(3)]
    total = MaskedSum(Frame((64, 3)))
    for seed, masks in zip(seeds, masks_of(3), strict=True):
        total.add(0, whole(upload_of(values, [Mask(seed), *masks])))
    total.remove(seeds[:2])
    assert total.open(3) is None
    total.remove(seeds[2:])
    assert total.open(3)[0].tolist() == [3 * 2**60, -15, 0]


@pytest.mark.parametrize(("bits", "share", "error"), [(16, 0.53, 2e-5), (8, 0.28, 4e-3)])
def test_a_narrow_download_is_smaller_and_keeps_statistics_exact(bits, share, error):
    rng = np.random.default_rng(0)
    weights = {"count": np.array(12345), "w": rng.uniform(-1, 1, (100, 99)).astype(np.float32)}
    layout = Layout.of(weights)
    packed = layout.pack(layout.flatten(weights), bits)
    unpacked = layout.split(layout.unpack(packed, bits))
    assert packed.nbytes < share * layout.nbytes
    assert unpacked["count"] == 12345
    assert unpacked["count"].dtype == np.int64
    np.testing.assert_allclose(unpacked["w"], weights["w"], atol=error)
