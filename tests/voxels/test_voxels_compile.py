"""torch.compile, export and gradients; and that the kernels compile cleanly, which needs no GPU."""

from dataclasses import replace

import pytest
import torch
from test_kernels_compile import assert_clean, empty
from torch._dynamo.testing import CompileCounterWithBackend
from voxels_oracle import cloud, layer

import warploom as wl
from warploom.bench.runner import check
from warploom.bench.suite import Random
from warploom.bench.suites.sparse_conv3d import SPARSE_CONV3D
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100


def inputs(device, count, stride=1):
    features, weight, bias = (tensor.clone() for tensor in layer(device, count))
    return features, wl.voxel_map(cloud(device, count), 3, stride=stride), weight, bias


@pytest.mark.parametrize("stride", [1, 2])
def test_one_graph_serves_other_clouds(device, stride):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(lambda *given: wl.sparse_conv3d(*given), backend=counter, fullgraph=True, dynamic=True)
    for count in 100, 200:
        given = inputs(device, count, stride)
        torch.testing.assert_close(fast(*given), wl.sparse_conv3d(*given), rtol=0, atol=0, check_stride=True)
    assert counter.frame_count == 1 and counter.graphs[-1].code.count("torch.ops.warploom.") == 1
    with pytest.raises(Exception, match="the map was made from"):
        fast(given[0][:150].clone(), *given[1:])


def test_a_map_is_built_between_graphs(device):
    def network(coordinates, features, weight, bias):
        return wl.sparse_conv3d(features.relu(), wl.voxel_map(coordinates, 3, stride=2), weight, bias).relu()

    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    for count in 100, 200:
        given = cloud(device, count), *layer(device, count)
        assert torch.equal(torch.compile(network, backend=counter)(*given), network(*given))
    assert any("warploom.sparse_conv3d" in graph.code for graph in counter.graphs)
    assert not any("sort" in graph.code for graph in counter.graphs)


@pytest.mark.gpu
def test_under_inductor():
    given = inputs("cuda", 300, 2)
    assert torch.equal(torch.compile(wl.sparse_conv3d, fullgraph=True)(*given), wl.sparse_conv3d(*given))


def test_export_and_opcheck(device):
    features, voxels, weight, bias = inputs(device, 100, 2)

    class Layer(torch.nn.Module):
        def forward(self, features):
            return wl.sparse_conv3d(features, voxels, weight, bias)

    assert torch.equal(torch.export.export(Layer(), (features,)).module()(features), Layer()(features))
    arguments = features, voxels._neighbours, weight, bias
    assert set(torch.library.opcheck(torch.ops.warploom.sparse_conv3d.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_inference_needs_no_no_grad_and_backward_raises(device, compiles):
    torch.compiler.reset()
    features, voxels, weight, bias = inputs(device, 100)
    expected = wl.sparse_conv3d(features, voxels, weight, bias)
    run = torch.compile(wl.sparse_conv3d, backend="aot_eager", fullgraph=True) if compiles else wl.sparse_conv3d
    got = run(features, voxels, torch.nn.Parameter(weight), bias)
    assert torch.equal(got, expected)
    with pytest.raises(RuntimeError, match="have no gradient"):
        got.sum().backward()


def test_five_clean_kernels_build_every_map():
    def maps():
        wl.voxel_map(cloud("cpu", 5), 3)
        wl.voxel_map(cloud("cpu", 50).int(), (2, 3, 4), stride=2, shape=20)

    with dry_run(H100) as kernels:
        maps()
    assert len(kernels) == 5
    assert_clean(maps)


def on_meta(count, channels, filters):
    voxels = wl.VoxelMap._of(empty(count, 4), empty(27, count, dtype=torch.int32), count, (3, 3, 3))
    return wl.sparse_conv3d(empty(count, channels), voxels, empty(filters, channels, 3, 3, 3), empty(filters))


@pytest.mark.parametrize(("channels", "filters"), [(3, 16), (64, 64), (72, 264)])
def test_the_products_kernels_are_clean(channels, filters):
    assert_clean(lambda: on_meta(100_000, channels, filters), every_size=False)


def test_a_dry_run_covers_every_number_of_voxels():
    with dry_run(H100) as known:
        on_meta(100, 64, 64)
    with dry_run(H100, every_size=False) as needed:
        for count in 1, 2, 16, 101, 4096, 50_001, 2_000_000:
            on_meta(count, 64, 64)
    assert needed and needed <= known


@pytest.mark.parametrize("variant", SPARSE_CONV3D.variants)
def test_the_benchmarks_contenders_agree(device, variant):
    case = SPARSE_CONV3D.variants[variant].build(Random(torch.bfloat16, device), 700, 64, 64)
    given = case.inputs()
    accuracy = check(case, given)
    assert accuracy.error <= accuracy.allowed
    wide = tuple(tensor.float() if tensor.is_floating_point() else tensor for tensor in given)
    assert check(replace(case, ours=case.peers["gather_scatter"]), wide).error < 1e-5
