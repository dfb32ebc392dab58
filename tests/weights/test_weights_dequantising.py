"""The kernels that dequantise in registers: each weight that they multiply, activation order, and views."""

import pytest
import torch
from four_bit_oracle import KINDS, four_bit
from moe.moe_oracle import check_grouped, check_moe, layer
from traps import fenced, poisoned
from weights_oracle import FP8, Job, Made, checkpoint, halves, inputs, make, plain, swiglu

import warploom as wl
from warploom.formats.api import unwrap, wrap
from warploom.formats.packed import concatenate

BF, HALF = torch.bfloat16, torch.half
UNDERFLOW = {BF: 2.0**-123, HALF: 2.0**-20}  # 16 times the least scale that A's type tells from zero
EITHER_DTYPE = pytest.mark.parametrize(("dtype", "rows"), [(BF, 16), (HALF, 328)])


def as_multiplied(weight, dtype, rows):
    """Read back through an identity, so many rows at a time."""
    k = weight.shape[1]
    eye = torch.eye(k + -k % rows, k, dtype=dtype, device=weight.device)
    with poisoned():
        return torch.cat([wl.linear(x, weight, out_dtype=torch.float32) for x in eye.split(rows)])[:k].T.double()


@pytest.mark.parametrize(("dtype", "rows"), [(BF, 16), (HALF, 16), (BF, 328)])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("int4_row", "mxfp4_ragged")])
def test_each_weight_is_rounded_once_whatever_its_scale(device, kind, dtype, rows):
    """A scale of another dtype than x's takes two steps, which may settle a near tie the other way."""
    exponents = (-26, 11) if HALF in (dtype, KINDS[kind].scales) else (-130, 123)
    weight, dense = four_bit(kind, (136, 328), device, exponents)
    allowed = torch.finfo(dtype).eps / 2 * (1 + 2**-6) * dense.abs() + UNDERFLOW[dtype]
    assert ((as_multiplied(weight, dtype, rows) - dense).abs() <= allowed).all()


@EITHER_DTYPE
@pytest.mark.parametrize("stored", [FP8, torch.int8])
def test_every_eight_bit_value_is_exact(device, stored, dtype, rows):
    bits = torch.arange(136 * 328, device=device).view(136, 328).remainder(257).to(torch.uint8)
    data = (bits.masked_fill(bits & 0x7F == 0x7F, 0) if stored is FP8 else bits).view(stored)
    weight, dense = checkpoint(data, torch.arange(1, 137, device=device) / 64, "w8a16")
    assert torch.equal(as_multiplied(weight, dtype, rows), dense)


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize(("form", "case"), [("w8a16_fp8", swiglu), ("int4_ragged", plain), ("mxfp4_ragged", plain)])
def test_the_other_variants(device, form, case, m):
    case(form, m, 200, 1096, device).check()


@pytest.mark.parametrize("n", [208, 200])
def test_a_gate_in_activation_order(device, n):
    halves("int4_ordered", 3, n, 328, device).check()


@pytest.mark.parametrize("m", [3, 300])
def test_blocks_of_any_heights_and_orders_may_be_gated(device, m):
    weights = tuple(make("int4_ordered", n, 328, device) for n in (96, 72, 104))
    bias, hidden = fenced(272, device=device), fenced(m, 136, device=device)
    Job(inputs(m, 328, device=device), weights, bias, gated=True, residual=hidden, out=hidden).check()


def test_the_most_blocks_with_the_most_parts_fit_one_launch(device):
    """Their tensor maps take over 4 KiB of arguments."""
    weights = tuple(make("int4", n, 256, device) for n in (16, 48, 80, 112, 32, 64, 96, 96))
    Job(inputs(3, 256, device=device), weights, gated=True, activation="silu").check()


def test_siblings_of_one_order_are_joined_into_one_product(device):
    weight, dense = four_bit("int4_ordered", (256, 328), device)
    joined = wrap(concatenate([unwrap(weight).narrow(0, *rows) for rows in ((0, 72), (72, 184))]))
    job, before = Job(inputs(3, 328, device=device), Made(joined, dense), constant_weight=True), wl.stats().launches
    job.run()
    assert wl.stats().launches - before == 2 * (device == "cuda")
    job.check()


@pytest.mark.parametrize("k", [72, 40008])
def test_activation_order_takes_rows_of_any_length_and_strides(device, k):
    """Shared memory does not hold the longer."""
    made = make("int4_ordered", 16, k, device)
    for x in inputs(3, k, device=device), inputs(k, 3, device=device).T:
        Job(x, made, constant_weight=True).check()


@pytest.mark.parametrize("kind", ["int4_ordered", "mxfp4"])
def test_shards_along_k_add_up_to_the_whole(device, kind):
    (weight, dense), x = four_bit(kind, (136, 720), device), inputs(3, 720, device=device)
    for start in range(0, 720, 180):
        shard = Made(wrap(unwrap(weight).narrow(1, start, 180)), dense[:, start : start + 180])
        Job(x[:, start : start + 180], shard, constant_weight=True).check()


def test_a_view_ignores_its_neighbours(device):
    """They share its last strip and its last unit, and are infinite in fp16."""
    scales = torch.full((32, 4), 1e6, device=device)
    scales[:24, :3] = 2**-5
    data = torch.randint(16, (32, 128), dtype=torch.uint8, device=device)
    view = unwrap(wl.QuantizedWeight(data, scales, "w4a16", group=32)).narrow(0, 0, 24).narrow(1, 0, 72)
    Job(inputs(3, 72, device=device, dtype=HALF), Made(wrap(view), (data[:24, :72].double() - 8) / 32)).check()


@pytest.mark.parametrize("tokens", [7, 300])
def test_experts_in_activation_order_skip_rows_of_no_expert(device, tokens):
    call = layer(device, tokens, hidden=328, scheme="int4_ragged")
    call["ids"][::3, 0], call["ids"][1] = -1, -1
    check_moe(**call)
    ends = torch.tensor([0, 0, 1, 1, 2, 2, 5, tokens - 1], device=device)
    check_grouped(inputs(328, tokens, device=device).T, call["gate_up"], ends)
