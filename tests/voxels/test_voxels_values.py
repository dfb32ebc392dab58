"""wl.sparse_conv3d against dense conv3d."""

import math

import pytest
import torch
import torch.nn.functional as F
from traps import assert_accurate, fenced, poisoned
from voxels_oracle import check_conv, cloud, layer

import warploom as wl
from warploom.bench.suites.sparse_conv3d import surfaces

SHAPE = 9, 10, 11


@pytest.mark.parametrize(("channels", "filters"), [(3, 16), (16, 32), (32, 3), (64, 64), (72, 72), (128, 264)])
def test_channels(device, channels, filters):
    check_conv(cloud(device, 300, (6, 7, 8)), *layer(device, 300, channels, filters))


@pytest.mark.parametrize("count", [1, 2, 63, 129, 257, 672])
def test_ragged_counts_up_to_a_full_grid(device, count):
    check_conv(cloud(device, count, (6, 7, 8)), *layer(device, count, dtype=torch.float16)[:2])


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (2, {}),
        (5, {}),
        ((1, 3, 4), {"shape": SHAPE}),
        (3, {"padding": (0, 1, 2)}),
        (2, {"stride": 2}),
        (3, {"stride": 2}),
        (3, {"stride": 2, "padding": 0, "shape": SHAPE}),
        ((3, 1, 1), {"stride": (2, 1, 1), "shape": SHAPE}),
        (1, {"stride": 3}),
    ],
    ids=str,
)
def test_windows(device, size, options):
    check_conv(cloud(device, 300, SHAPE), *layer(device, 300, 16, 32, size), **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_an_even_window_is_padded_as_same_is():
    coordinates, (features, weight, _) = (
        cloud("cpu", 60, (3, 4, 5), 1),
        layer("cpu", 60, 2, 3, (2, 4, 3), torch.float64),
    )
    sites, grid = coordinates[:, 1:].unbind(1), features.new_zeros(3, 4, 5, 2)
    expected = F.conv3d(grid.index_put_(sites, features).movedim(-1, 0), weight, padding="same").movedim(0, -1)[sites]
    torch.testing.assert_close(wl.sparse_conv3d(features, wl.voxel_map(coordinates, (2, 4, 3)), weight), expected)


def test_views(device):
    coordinates, (features, weight, bias) = cloud(device, 300, (5, 6, 7)), layer(device)
    expected = check_conv(coordinates, features, weight, bias)[1]
    for rows in (
        fenced(300, 64, device=device, pad=64),
        fenced(300, 64, device=device, shift=1),
        fenced(64, 300, device=device).T,
    ):
        assert torch.equal(check_conv(coordinates, rows.copy_(features), weight, bias)[1], expected)
    check_conv(coordinates, features[:1].expand(300, 64), weight, bias)
    check_conv(coordinates, features, weight.contiguous(), fenced(128, device=device, dtype=torch.float32)[::2])
    check_conv(coordinates, features, fenced(3, 3, 3, 64, 64, device=device).permute(4, 3, 0, 1, 2), bias)


def test_more_tiles_than_sms(device):
    """The grid is too large for the dense oracle, so this gathers through the map, which has tests of its own."""
    count = 70_001 if device == "cuda" else 700
    voxels = wl.voxel_map(surfaces(count, device)[torch.randperm(count)], 3)
    features, weight, bias = layer(device, count)
    padded, matrices = F.pad(features.double(), (0, 0, 0, 1)), weight.double().flatten(2).unbind(2)
    exact = sum(padded[rows] @ matrix.T for rows, matrix in zip(voxels._neighbours, matrices, strict=True)) + bias
    with poisoned():
        got = wl.sparse_conv3d(features, voxels, weight, bias)
    assert_accurate(got, exact.to(got.dtype), exact)
    assert torch.equal(wl.sparse_conv3d(features, voxels, weight, bias), got)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("channels", "filters"), [(3, 16), (64, 64), (72, 72)])
def test_a_bad_value_reaches_only_its_neighbours(device, channels, filters, poison):
    coordinates, (features, weight, bias) = cloud(device, 300), layer(device, 300, channels, filters)
    voxels, bad = wl.voxel_map(coordinates, 3), [0, 150, 299]
    clean = wl.sparse_conv3d(features, voxels, weight, bias)
    features[bad] = poison
    got = wl.sparse_conv3d(features, voxels, weight, bias)
    apart = (coordinates[:, None] - coordinates[bad]).abs()
    near = ((apart[..., 0] == 0) & (apart.amax(2) <= 1)).any(1)
    assert not got[near].isfinite().any() and torch.equal(got[~near], clean[~near])


def test_layers_share_a_map_and_feed_the_next(device):
    coordinates, (features, weight, bias) = cloud(device, 300, (6, 7, 8)), layer(device)
    for stride in 1, 2, 1, 2:
        voxels, features = check_conv(coordinates, features, weight, bias, stride=stride)
        coordinates = voxels.coordinates
    voxels = wl.voxel_map(coordinates, 3)
    once = wl.sparse_conv3d(features, voxels, weight)
    voxels.coordinates.fill_(-1)
    assert torch.equal(wl.sparse_conv3d(features, voxels, weight.neg_()), -once)


@pytest.mark.parametrize(("count", "channels", "filters"), [(0, 64, 64), (5, 64, 0), (5, 0, 64)])
def test_empty(device, count, channels, filters):
    voxels, (features, weight, bias) = wl.voxel_map(cloud(device, count), 3), layer(device, count, channels, filters)
    before = wl.stats()
    assert torch.equal(wl.sparse_conv3d(features, voxels, weight, bias), bias.expand(count, filters))
    assert torch.equal(wl.sparse_conv3d(features, voxels, weight), bias.new_zeros(count, filters))
    assert wl.stats() == before


def test_the_operator_skips_an_index_out_of_range(device):
    voxels, (features, weight, bias) = wl.voxel_map(cloud(device, 300), 3), layer(device)
    expected, rows = wl.sparse_conv3d(features, voxels, weight, bias), voxels._neighbours
    for absent in 300, 2**31 - 1, -(2**31):
        got = torch.ops.warploom.sparse_conv3d(features, rows.where(rows >= 0, absent), weight, bias)
        assert torch.equal(got, expected)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("features", lambda t: t[:, :32], ValueError, "features has 32 channels, but weight takes 64"),
        ("features", lambda t: t[:9], ValueError, "features has 9 rows, but the map was made from 300 voxels"),
        ("features", lambda t: t[None], ValueError, r"features has shape .* must be \[n, C\]"),
        ("features", lambda t: t.int(), TypeError, "features has dtype torch.int32"),
        ("features", lambda t: t.to("meta"), ValueError, "voxels is on .*, but features is on meta"),
        ("voxels", lambda v: v.coordinates, TypeError, "voxels must be what wl.voxel_map returns, not Tensor"),
        ("voxels", lambda v: wl.voxel_map(v.coordinates, (1, 3, 9)), ValueError, r"1, 3, 9\] .*kernel_size"),
        ("voxels", lambda v: wl.voxel_map(v.coordinates[:9], 3), ValueError, "made from 9 voxels"),
        ("weight", lambda t: t.flatten(2), ValueError, r"must be \[K, C, depth, height, width\]"),
        ("weight", lambda t: t.float(), TypeError, "weight has dtype torch.float32"),
        ("weight", lambda t: t.to("meta"), ValueError, "weight is on meta, but features is on"),
        ("bias", lambda t: t[:3], ValueError, r"bias has shape \[3\], but must be \[64\]"),
        ("bias", lambda t: 1.0, TypeError, "bias must be a tensor"),
    ],
)
def test_bad_arguments_after_a_good_call(device, name, change, error, message):
    call = dict(zip(("features", "weight", "bias"), layer(device), strict=True))
    call["voxels"] = wl.voxel_map(cloud(device, 300), 3)
    expected = wl.sparse_conv3d(**call)
    with pytest.raises(error, match=message):
        wl.sparse_conv3d(**call | {name: change(call[name])})
    assert torch.equal(wl.sparse_conv3d(**call), expected)
