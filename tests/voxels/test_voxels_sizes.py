"""Clouds that change their size from frame to frame."""

import pytest
import torch
from voxels_oracle import check_conv, check_map, cloud, layer

import warploom as wl
from warploom.ops.voxels import api
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

GRID = 20, 20, 20


@pytest.mark.parametrize(("stride", "channels"), [(1, 16), (1, 3), (2, 16)])
def test_padded_maps_give_each_cloud_its_own_rows(device, stride, channels):
    for count in 1025, 1087, 1088:
        coordinates = cloud(device, count, GRID)
        voxels, got = check_conv(
            coordinates, *layer(device, count, channels, 32 if channels > 3 else 16), stride=stride
        )
        assert len(got) == len(voxels.coordinates) > 1024
    check_map(coordinates[1:], 3, stride=stride)


def test_clouds_of_about_one_size_share_a_plan():
    coordinates, (features, *rest) = cloud("cpu", 1216, GRID), layer("meta", 1216)
    api._plan.cache_clear()
    with dry_run(H100, every_size=False):
        for count in range(1153, 1217, 7):
            voxels = wl.voxel_map(coordinates[:count], 3)
            voxels._table = voxels._table.to("meta")
            assert wl.sparse_conv3d(features[:count], voxels, *rest).shape == (count, 64)
    assert api._plan.cache_info().misses == 1


def test_compiled_code_cuts_the_padding_off(device):
    torch.compiler.reset()
    fast = torch.compile(lambda *given: wl.sparse_conv3d(*given), backend="aot_eager", fullgraph=True, dynamic=True)
    for count in 1100, 1152, 1200:
        features, weight, bias = (tensor.clone() for tensor in layer(device, count, 16, 32))
        given = features, wl.voxel_map(cloud(device, count, GRID), 3), weight, bias
        assert torch.equal(fast(*given), wl.sparse_conv3d(*given))
