import copy
import threading
from collections import namedtuple
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import warploom as wl
from warploom.cudagraphs.api import MAX_SIGNATURES

pytestmark = [pytest.mark.usefixtures("captures"), pytest.mark.filterwarnings("error:graphed")]
close = partial(assert_close, rtol=1e-4, atol=1e-4)


def test_results_belong_to_the_caller(rand):
    run, x, y = wl.graphed(lambda x: (x * 2, x, x[:, 1:])), rand(10, 10), rand(10, 10)
    first, second = run(x), run(y)
    close(first, (x * 2, x, x[:, 1:]))
    close(second, (y * 2, y, y[:, 1:]))


def test_graphs_are_bounded_and_larger_batches_run_eagerly(rand, captures):
    run, x = wl.graphed(torch.sin, 48), rand(1000, 3)
    for rows in range(1001):
        assert torch.equal(run(x[:rows]), x[:rows].sin())
    assert captures == [(rows, 3) for rows in (1, 2, 4, 8, 16, 32, 48)]


def test_a_changing_number_stops_making_graphs(rand, captures):
    run, x = wl.graphed(torch.mul), rand(2, 3)
    with pytest.warns(RuntimeWarning, match="call signatures"):
        for scale in range(2 * MAX_SIGNATURES):
            close(run(x, scale), x * scale)
    assert len(captures) == MAX_SIGNATURES


def test_equal_constants_of_other_types_are_other_calls(device):
    run, x = wl.graphed(torch.mul), torch.ones(2, dtype=torch.int32, device=device)
    assert [run(x, scale).dtype for scale in (1, 1.0)] == [torch.int32, torch.float32]
    assert [run(x, scale).signbit().all().item() for scale in (0.0, -0.0)] == [False, True]


def test_warmup_captures_everything_largest_first(rand, captures):
    def function(x, *, scale):
        return x * scale

    run, scale = wl.graphed(function, 4, lengths=(6, 3)), rand(1, 1, 2)
    run.warmup(rand(9, 5, 2), scale=scale)
    wanted = [(rows, length, 2) for rows in (4, 2, 1) for length in (6, 3)]
    assert captures == wanted
    for x in (rand(rows, length, 2) for rows in range(1, 6) for length in range(8)):
        close(run(x, scale=scale), x * scale)
    assert captures == wanted


@pytest.mark.parametrize("shapes", [[], [(0, 4)], [(3, 0)]])
def test_warmup_says_when_it_has_no_example(rand, captures, shapes):
    with pytest.warns(RuntimeWarning, match="warmup captures nothing"):
        wl.graphed(torch.relu, lengths=(8,)).warmup(*map(rand, shapes))
    assert not captures


def test_padding_is_zero_after_a_larger_call(rand, captures):
    run = wl.graphed(lambda x: x + 0 * x.sum(), 8, lengths=[8])
    run(rand(7, 7))
    run(rand(8, 8) * torch.nan)
    close(run(x := rand(5, 3)), x)
    assert captures == [(8, 8)]


def test_nested_arguments_and_results(rand, captures):
    Pair = namedtuple("Pair", "a b")

    def function(items, pair, *, options):
        total = items[0] + items[1]["x"] * pair.a + pair.b
        return {"sum": [total, None], "pair": Pair(total.T, options["name"])}

    run = wl.graphed(function)
    for rows in 5, 7, 6:
        args = [rand(rows, 8), {"x": rand(rows, 1)}], Pair(rand(()), rand(1, 8))
        got, wanted = run(*args, options={"name": "n"}), function(*args, options={"name": "n"})
        close((got["sum"], got["pair"].a), (wanted["sum"], wanted["pair"].a))
        assert got["pair"].b == "n"
    assert len(captures) == 1


def test_sizes_that_equal_a_bucket_by_chance_are_kept(rand):
    weight = rand(4, 8)

    def function(x):
        return x @ weight, x @ x.mT, x.sum(1), x.transpose(0, 1)

    run = wl.graphed(function, 4, lengths=(8,))
    for x in rand(4, 8, 4), rand(3, 5, 4), rand(4, 4, 4), rand(1, 1, 4):
        close(run(x), function(x))


def test_a_weight_argument_is_not_padded_when_it_matches_the_batch(rand, captures):
    def function(x, keys):
        return (x @ keys.T).softmax(1) @ keys

    run, keys = wl.graphed(function), rand(5, 3)
    for rows in 6, 5:
        close(run(x := rand(rows, 3), keys), function(x, keys))
    assert len(captures) == 1
    close(wl.graphed(function)(x, keys), function(x, keys))  # with no earlier call to learn from


def test_layouts(rand):
    run = wl.graphed(torch.relu)
    x = rand(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    close(run(x), x.relu(), check_stride=True)
    close(run(y := rand(1, 4, 5, 12)[..., ::2].expand(3, -1, -1, -1)), y.relu())


def test_random_numbers_are_new_each_call(rand):
    run, x = wl.graphed(lambda x: x + torch.rand_like(x)), rand(3, 64) * 0
    assert not torch.equal(run(x), run(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_runs_plainly(rand, captures):
    x = torch.nested.nested_tensor([rand(2), rand(3)])
    close(wl.graphed(torch.relu)(x).unbind(), x.relu().unbind())
    assert not captures


def test_modes_share_graphs_and_backward_raises(rand, block, captures):
    run, x = wl.graphed(block), rand(3, 8)
    for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
        with mode():
            close(y := run(x.clone()), wanted := block(x))
            assert (y.is_inference(), y.requires_grad) == (wanted.is_inference(), wanted.requires_grad)
    assert len(captures) == 1
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="no gradient"):
        wl.graphed(block, watch=[])(x).sum().backward()
    with pytest.raises(RuntimeError, match="no gradient"):
        (wl.graphed(torch.sin)(x.requires_grad_()) + x).sum().backward()


def test_threads(rand, block):
    run, results = wl.graphed(block, 8), {}
    inputs = [rand(rows, 8) for rows in (3, 4, 5, 8)]

    def work(x):
        results[x] = [run(x) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    for x in inputs:
        close(results[x], [block(x)] * 20)


def test_with_torch_compile_outside_and_inside(rand, block, captures):
    x, graphs = rand(3, 8), []
    run = wl.graphed(block)
    close(torch.compile(lambda x: run(x), backend="eager", fullgraph=True)(x), block(x))
    assert not captures
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    close(wl.graphed(compiled)(x), x.sin())
    assert len(graphs) == len(captures) == 1


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda x: (x, object()), TypeError, "returns a object"),
        (lambda x: x[:, 1:].relu_(), RuntimeError, "writes to its tensor argument 0"),
        (lambda x: x @ x, RuntimeError, "3x4 and 3x4"),
    ],
)
def test_refusals(rand, function, error, cause):
    before = (x := rand(3, 4)).clone()
    run = wl.graphed(function)
    for _ in range(2):
        with pytest.raises(error, match=cause):
            run(x)
    assert torch.equal(x, before)


def test_writing_to_state_is_refused_and_undone(rand, block):
    before = copy.deepcopy(block.train().state_dict())
    with pytest.raises(RuntimeError, match="did not make"):
        wl.graphed(block)(rand(3, 8))
    assert_close(block.state_dict(), before, rtol=0, atol=0)


def test_an_opaque_argument_is_refused(rand):
    with pytest.raises(TypeError, match="argument is a Tanh"):
        wl.graphed(lambda x, f: f(x))(rand(2), nn.Tanh())
