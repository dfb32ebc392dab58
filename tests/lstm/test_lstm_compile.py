"""torch.compile, export and gradients; and plans and clean kernels, which need no GPU."""

from itertools import product

import pytest
import torch
from lstm_oracle import flat, normal, packed, pair, same, state
from torch._dynamo.testing import CompileCounterWithBackend

import warploom as wl
from warploom.bench.runner import check
from warploom.bench.suite import Random
from warploom.bench.suites import lstm as suite
from warploom.ops.lstm.api import LstmCall
from warploom.ops.lstm.plan import TENSORS, plan_resident, plan_step
from warploom.ops.lstm.tiling import Sizes, Tiling, choose
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.layout import Layout
from warploom.runtime.plan import dry_run
from warploom.runtime.target import CARDS, H100, Target


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_one_graph_serves_other_batches_and_lengths(device):
    stock, ours = pair(device, 64, 64, num_layers=2, bidirectional=True, batch_first=True)
    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(ours.eval(), backend=counter, fullgraph=True, dynamic=True)
    for batch, steps in (3, 6), (5, 7):
        x, hx = normal(stock, batch, steps, 64), state(stock, batch)
        assert same(fast(x, hx), ours(x, hx))
    assert counter.frame_count == 1 and counter.graphs[-1].code.count("torch.ops.warploom.lstm") == 2


@pytest.mark.parametrize(("lengths", "given"), [([2, 4, 1], True), ([4, 2, 1], False), ([4, 2, 1], True)], ids=str)
def test_a_packed_sequence_compiles(device, lengths, given):
    stock, ours = pair(device, 64, 64)
    x, hx = packed(stock, lengths, enforce_sorted=lengths[0] == 4), state(stock, 3) if given else None
    assert same(torch.compile(ours, backend="aot_eager", fullgraph=True)(x, hx), ours(x, hx))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "warploom"])
def test_under_a_compiler(backend):
    stock, ours = pair("cuda", 64, 64, num_layers=2, bidirectional=True)
    x = normal(stock, 6, 3, 64)
    assert same(torch.compile(ours, backend=backend, fullgraph=True)(x), ours(x))


def test_export_and_opcheck(device):
    stock, ours = pair(device, 64, 64)
    x = normal(stock, 4, 3, 64)
    assert same(torch.export.export(ours, (x,)).module()(x), ours(x))
    call = LstmCall(normal(stock, 4, 3, 256), *state(stock, 3), ours.weight_hh_l0, None, ours.bias_hh_l0, None, None, 3)
    assert set(torch.library.opcheck(call.overload, call.flatten()).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_inference_needs_no_no_grad_and_backward_raises(device, compiles):
    stock, ours = pair(device, 64, 64)
    x, hx = normal(stock, 4, 3, 64), state(stock, 3)
    expected = flat(ours(x, hx))
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    for index, tensor in enumerate((x, *hx)):
        tensor.requires_grad_()
        got = flat(run(x, hx))[index]
        assert torch.equal(got, expected[index])
        with pytest.raises(RuntimeError, match="have no gradient"):
            got.sum().backward()
        tensor.requires_grad_(False)


def resident(tiling, device=H100, dtype=torch.float16, steps=300):
    layouts = [Layout.dense(slot, (4, tiling.sizes.hidden), dtype) for slot in range(TENSORS)]
    return plan_resident(layouts, tiling, steps, True, device)


@pytest.mark.parametrize("card", [H100, CARDS["h20"], Target("group", 16, 3e12, 8)], ids=lambda card: card.name)
def test_a_cooperative_grid_is_whole_teams_that_fit_the_card(card):
    for sizes in map(Sizes._make, product((1, 64, 5000), (1, 250, 1024, 1500, 2112, 2113), (1, 2))):
        if tiling := choose(sizes, card):
            launch = resident(tiling, card, steps=1).launches[-1]
            assert launch.cooperative and 0 < launch.clusters <= card.sms and launch.clusters % tiling.gang_blocks == 0
            assert 16 * tiling.gang_blocks >= sizes.hidden and launch.shared_bytes <= 227 * 1024
        else:
            assert sizes.batch > 1 or sizes.hidden > 16 * card.sms


def test_a_dry_run_covers_every_batch():
    stock, ours = pair("meta", 64, 1024)
    with dry_run(H100) as known:
        ours(normal(stock, 5, 3, 64))
    with dry_run(H100, every_size=False) as needed:
        for batch in 2, 20, 64, 128, 4096:
            ours(normal(stock, 9, batch, 64))
            wl.linear(
                normal(stock, batch, 1024),
                ours.weight_hh_l0,
                ours.bias_hh_l0,
                out_dtype=torch.float32,
                constant_weight=True,
            )
    assert needed <= known and {"lstm_resident", "lstm_step"} < {kernel.name for kernel in needed}


@pytest.mark.parametrize(
    ("hidden", "columns", "dtype"),
    [(37, 8, torch.bfloat16), (1024, 32, torch.float16), (1024, 64, torch.bfloat16), (1536, 32, torch.float16)],
    ids=str,
)
def test_the_kernels_are_clean(hidden, columns, dtype):
    sizes = Sizes(64, hidden, 2)
    for launch in *resident(Tiling(sizes, columns), dtype=dtype).launches[-2:], *plan_step(sizes, dtype).launches:
        compiled = compile_kernel(launch.kernel)
        assert "registers" in compiled.log and not compiled.defects and "warning" not in compiled.log


def test_the_benchmarks_contenders_agree(device):
    case = suite.layer(Random(torch.float16, device), 7, 3, 64)
    accuracy = check(case, case.inputs())
    assert accuracy.error <= accuracy.allowed
