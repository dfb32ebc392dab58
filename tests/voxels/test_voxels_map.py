"""wl.voxel_map against brute force."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from voxels_oracle import check_map, cloud, dense

import warploom as wl
from warploom.bench.suites.sparse_conv3d import surfaces

LAST = 2**30 - 1
STRIDES = pytest.mark.parametrize("stride", [1, 2])


@pytest.mark.parametrize("seed", range(40))
def test_any_window_over_any_cloud(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def three(low, high):
        return tuple(draw.randint(low, high) for _ in range(3))

    shape = three(4, 12)
    options = {
        "stride": draw.choice([1, 2, three(1, 5)]),
        "padding": draw.choice([None, 0, three(0, 4)]),
        "shape": draw.choice([None, shape]),
    }
    coordinates = cloud(device, draw.choice([1, 2, 33, 257]), shape, draw.randint(1, 3))
    check_map(coordinates.to(draw.choice([torch.int32, torch.int64])), three(1, 4), **options)


@pytest.mark.parametrize("shape", [None, (9, 10, 11)])
@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, None), (2, 2, None), (3, (1, 2, 3), 0), (2, 3, 2)])
def test_strided_outputs_are_where_conv3d_meets_a_voxel(device, size, stride, padding, shape):
    coordinates, options = cloud(device, 60), {"stride": stride, "padding": padding, "shape": shape}
    counts = dense(coordinates, torch.ones(60, 1), torch.ones(1, 1, size, size, size), None, **options)
    assert wl.voxel_map(coordinates, size, **options).coordinates.tolist() == (counts[..., 0] > 0.5).nonzero().tolist()


@STRIDES
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_far_sites_that_share_their_low_bits_are_not_confused(device, stride, dtype):
    values = torch.tensor([0, 1, 2**16, 2**21 + 1, LAST - 1, LAST], dtype=dtype, device=device)
    check_map(torch.cartesian_prod(values[[0, 2, 5]], values, values, values), 3, stride=stride)


def test_the_largest_stride_and_padding_at_the_far_end(device):
    coordinates = cloud(device, 50, (4, 4, 4)) + LAST - 3
    check_map(coordinates, 3, stride=(1, 2**16 - 1, 2), padding=(2**16 - 1, 49152, 2**16 - 1))
    assert len(check_map(coordinates, 3, stride=(1, 1, 2), padding=2**16 - 1, shape=LAST + 1).coordinates)


@STRIDES
def test_any_strides_and_alignment(device, stride):
    coordinates = cloud(device, 100).int()
    wide = torch.full((200, 9), -1, dtype=torch.int32, device=device)
    shifted = wide.flatten().clone()[1:401].view(100, 4)
    for view in wide[1::2, 1::2].copy_(coordinates), shifted.copy_(coordinates), coordinates.T.contiguous().T:
        check_map(view, 3, stride=stride)
    check_map(torch.arange(20, device=device)[:, None].expand(20, 4), 3, stride=stride)


@pytest.mark.gpu
@STRIDES
def test_more_voxels_than_threads_give_the_references_map(stride):
    coordinates = surfaces(400_003, "cuda")[torch.randperm(400_003)]
    wl.configure(disable=["voxel_map"])
    try:
        before, expected = wl.stats(), wl.voxel_map(coordinates, 3, stride=stride)
        assert wl.stats() == before
    finally:
        wl.configure(disable=())
    for _ in range(3):
        got = wl.voxel_map(coordinates, 3, stride=stride)
        assert torch.equal(got.coordinates, expected.coordinates) and torch.equal(got._neighbours, expected._neighbours)


@STRIDES
def test_no_voxels(device, stride):
    assert check_map(cloud(device, 0), 3, stride=stride).coordinates.shape == (0, 4)


def test_voxels_that_no_window_holds(device):
    assert check_map(torch.tensor([[0, 1, 1, 1]], device=device), 1, stride=2).coordinates.shape == (0, 4)


@STRIDES
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_map_is_a_snapshot(device, stride, dtype):
    coordinates = cloud(device, 50).to(dtype)
    voxels = wl.voxel_map(coordinates, 3, stride=stride)
    copies = copy.deepcopy(voxels), pickle.loads(pickle.dumps(voxels))
    coordinates.fill_(-1)
    for kept in copies:
        assert torch.equal(voxels.coordinates, kept.coordinates) and torch.equal(voxels._neighbours, kept._neighbours)
        assert repr(kept).startswith(f"<VoxelMap of 50 voxels to {len(voxels.coordinates)}, kernel_size=(3, 3, 3)")


@STRIDES
@pytest.mark.parametrize(
    ("site", "shape", "message"),
    [
        ([0, 1, -1, 2], None, "y is negative"),
        ([-1, 0, 0, 0], 20, "batch is negative"),
        ([0, -(2**63), 0, 0], None, "z is negative"),
        ([0, 0, 0, LAST + 1], None, f"x is above the limit of {LAST}"),
        ([2**32, 19, 19, 19], 20, f"batch is above the limit of {LAST}"),
        ([0, 9, 0, 0], (9, 10, 11), r"z is outside shape \[9, 10, 11\]"),
        ([0, 0, 0, 11], (9, 10, 11), r"x is outside shape \[9, 10, 11\]"),
    ],
)
def test_a_site_off_the_grid_is_named(device, stride, site, shape, message):
    coordinates = cloud(device, 50)
    coordinates[37] = torch.tensor(site)
    with pytest.raises(ValueError, match=rf"coordinates row 37 is \{site}, whose {message}"):
        wl.voxel_map(coordinates, 3, stride=stride, shape=shape)
    check_map(coordinates[:37], 3, stride=stride, shape=shape)


@STRIDES
def test_the_first_duplicate_is_named(device, stride):
    coordinates = cloud(device, 1000)
    coordinates[[400, 700, 900]] = coordinates[[123, 123, 5]]
    with pytest.raises(ValueError, match=rf"row 400 is \{coordinates[123].tolist()}, a duplicate of row 123"):
        wl.voxel_map(coordinates, 3, stride=stride)
    with pytest.raises(ValueError, match=r"row 1 is .*, a duplicate of row 0"):
        wl.voxel_map(coordinates[:1].expand(5000, 4), 3, stride=stride)
    check_map(coordinates[:100], 3, stride=stride)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"coordinates": [[0, 0, 0, 0]]}, TypeError, "coordinates must be a tensor"),
        ({"coordinates": torch.zeros(1, 4)}, TypeError, "coordinates has dtype torch.float32"),
        ({"coordinates": torch.zeros(5, 3).int()}, ValueError, r"shape \[5, 3\], but must be \[n, 4\]"),
        ({"coordinates": torch.zeros(4).int()}, ValueError, r"shape \[4\], but must be \[n, 4\]"),
        ({"coordinates": torch.zeros(1, 4).int().to("meta")}, RuntimeError, "on the meta device"),
        ({"coordinates": torch.zeros(4).int().expand(2**29 + 1, 4)}, ValueError, f"limit of {2**29}"),
        ({"coordinates": torch.zeros(4).int().expand(2**26 + 1, 4), "stride": 2}, ValueError, f"limit of {2**26}"),
        ({"kernel_size": 0}, ValueError, "kernel_size is 0"),
        ({"kernel_size": 3.0}, TypeError, "kernel_size must be a whole number"),
        ({"kernel_size": (3, 3)}, ValueError, "kernel_size has 2 values"),
        ({"kernel_size": 17}, ValueError, "4913 taps, above the limit of 4096"),
        ({"stride": (1, 0, 1)}, ValueError, "stride is 0"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "same"}, TypeError, "padding must be a whole number, not str"),
        ({"shape": (2, 9, 10, 11)}, ValueError, "shape has 4 values"),
        ({"shape": (9, 2, 9), "stride": 2, "padding": 0}, ValueError, r"is larger than shape \[9, 2, 9\]"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        wl.voxel_map(**{"coordinates": cloud("cpu", 5), "kernel_size": 3} | changes)


@pytest.mark.parametrize("form", [list, torch.Size, torch.tensor, np.array])
def test_sizes_in_any_sequence_or_array(form):
    coordinates = cloud("cpu", 20, (6, 7, 8))
    got = wl.voxel_map(coordinates, form([3]), stride=form([2, 1, 2]), shape=form([6, 7, 8]))
    expected = wl.voxel_map(coordinates, 3, stride=(2, 1, 2), shape=(6, 7, 8))
    assert torch.equal(got.coordinates, expected.coordinates) and torch.equal(got._neighbours, expected._neighbours)


def test_a_map_has_no_constructor():
    with pytest.raises(TypeError, match=r"made by wl\.voxel_map"):
        wl.VoxelMap(cloud("cpu", 5), 3)
