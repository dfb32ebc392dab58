"""Streams, threads, graphs, dependent launch and fallbacks."""

import pytest
import torch
from traps import ON_GPU, captured, late_writer, on_new_thread, on_side_stream, replay_together
from voxels_oracle import cloud, layer

import warploom as wl

pytestmark = ON_GPU
STRIDES = pytest.mark.parametrize("stride", [1, 2])


def convolve(stride, coordinates, features, weight, bias):
    return wl.sparse_conv3d(features, wl.voxel_map(coordinates, 3, stride=stride), weight, bias)


@STRIDES
def test_runs_on_the_callers_stream_and_on_a_new_thread(device, stride):
    coordinates, (features, *rest) = cloud(device, 300), layer(device)
    expected = convolve(stride, coordinates, features, *rest)
    voxels = on_side_stream(lambda: wl.voxel_map(coordinates, 3, stride=stride), coordinates)
    assert torch.equal(on_side_stream(lambda: wl.sparse_conv3d(features, voxels, *rest), features), expected)
    assert torch.equal(on_new_thread(convolve, stride, coordinates, features, *rest), expected)


def test_graphs_follow_changed_features_and_weights(device):
    voxels, layers = wl.voxel_map(cloud(device, 300), 3), [layer(device) for _ in range(2)]

    def chain(h, weight, bias):
        for _ in range(5):
            h = wl.sparse_conv3d(h, voxels, weight, bias)
        return h

    graphs = [captured(chain, *tensors) for tensors in layers]
    for features, weight, _ in layers:
        features.normal_()
        weight.neg_()
    replay_together(graphs)
    for (_, got), tensors in zip(graphs, layers, strict=True):
        assert torch.equal(got, chain(*tensors))


def test_a_map_is_refused_during_capture_which_carries_on(device):
    coordinates, (features, *rest) = cloud(device, 300), layer(device)
    voxels = wl.voxel_map(coordinates, 3)

    def run():
        with pytest.raises(RuntimeError, match="during CUDA graph capture"):
            wl.voxel_map(coordinates, 3)
        return wl.sparse_conv3d(features, voxels, *rest)

    graph, got = captured(run)
    graph.replay()
    assert torch.equal(got, wl.sparse_conv3d(features, voxels, *rest))


def test_waits_for_a_predecessor_that_signals_early(device):
    voxels, (features, weight, bias) = wl.voxel_map(cloud(device, 300), 3), layer(device)
    expected = wl.sparse_conv3d(features, voxels, weight, bias)
    for target in features, voxels._neighbours, weight, bias:
        write_late = late_writer(target)
        for _ in range(2):
            write_late()
            assert torch.equal(wl.sparse_conv3d(features, voxels, weight, bias), expected)


def test_runs_in_a_compute_group(device):
    tensors = cloud(device, 1500), *layer(device, 1500)
    expected = convolve(2, *tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(wl.compute_groups([16])[0].stream):
        torch.testing.assert_close(convolve(2, *tensors), expected, atol=2**-6, rtol=2**-6)


def test_a_fallback_is_reported_and_can_be_captured(device, lenient, monkeypatch):
    coordinates, (features, *rest) = cloud(device, 300), layer(device, dtype=torch.float32)
    voxels = wl.voxel_map(coordinates, 3)
    with pytest.warns(wl.FallbackWarning, match="features is torch.float32"):
        eager = wl.sparse_conv3d(features, voxels, *rest)
    graph, got = captured(wl.sparse_conv3d, features, voxels, *rest)
    graph.replay()
    on_host = convolve(1, *(tensor.cpu() for tensor in (coordinates, features, *rest)))
    torch.testing.assert_close((eager.cpu(), got.cpu()), (on_host, on_host))
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    with pytest.raises(wl.FallbackError, match=r"features is torch\.float32"):
        wl.sparse_conv3d(features, voxels, *rest)
