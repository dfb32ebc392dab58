"""Streams, threads, graphs and dependent launch."""

import pytest
import torch
from conv_oracle import layer, statistics, whole
from traps import assert_chain_holds, captured, on_new_thread, on_side_stream, replay_together

import warploom as wl

pytestmark = pytest.mark.gpu
PATHS = {  # the last three need scratch
    "windows": (3, 64, 11, 13, 40, 3, 3),
    "1x1": (3, 64, 11, 13, 40, 1, 1),
    "split": (1, 512, 7, 7, 136, 3, 3),
    "packed": (3, 5, 11, 13, 40, 3, 3),
    "stem": (2, 3, 32, 48, 64, 7, 7),
}
EVERY_PATH = pytest.mark.parametrize("sizes", PATHS.values(), ids=PATHS)


def same(x, weight, bias):
    return wl.conv2d(x, weight, bias, padding="same")


@EVERY_PATH
def test_runs_on_the_callers_stream(sizes):
    given = layer("cuda", *sizes)
    assert torch.equal(same(*given), on_side_stream(lambda: same(*given), given[0]))


@EVERY_PATH
def test_runs_as_a_new_threads_first_action(sizes):
    given = layer("cuda", *sizes)
    assert torch.equal(same(*given), on_new_thread(same, *given))


@EVERY_PATH
def test_a_remembered_plan_follows_new_tensors(sizes):
    layers = [layer("cuda", *sizes) for _ in range(3)]
    results = [same(*given) for given in layers]
    assert all(torch.equal(got, on_new_thread(same, *given)) for got, given in zip(results, layers, strict=True))


@EVERY_PATH
def test_graphs_replay_together_and_read_their_tensors_live(sizes):
    layers = [layer("cuda", *sizes) for _ in range(2)]
    graphs = [captured(same, *given) for given in layers]
    for given in layers:
        for tensor, fresh in zip(given, layer("cuda", *sizes), strict=True):
            tensor.data.copy_(fresh)
    replay_together(graphs)
    assert all(torch.equal(got, same(*given)) for (_, got), given in zip(graphs, layers, strict=True))


def test_a_first_call_may_be_captured_and_reads_its_statistics_live():
    given, norm = layer("cuda", *PATHS["stem"]), statistics("cuda", 64, torch.bfloat16)

    def unseen():
        return wl.conv2d(*given, batch_norm=norm, activation="gelu_tanh")

    graph, got = captured(unseen)
    for vector in norm[:4]:
        vector.data.add_(1)
    graph.replay()
    assert torch.equal(got, unseen())


@pytest.mark.parametrize(("batch", "channels"), [(1, 64), (24, 64), (2, 3)])
def test_a_long_chain_equals_its_synchronised_steps(batch, channels):
    """Each kernel may start before the last has ended, and the allocator hands it memory that the last one read."""
    start = whole("cuda", batch, channels, 28, 28)
    layers = [layer("cuda", 1, channels, 1, 1, channels, window, window)[1:] for window in (3, 1, 3)]
    for weight, _ in layers:
        weight /= 2 * weight[0].numel() ** 0.5

    def chain(pause):
        h = start
        for step in range(30):
            h = same(h, *layers[step % 3])
            pause()
        return h

    assert_chain_holds(chain)
