"""Bad input gets an error that names it, before any launch."""

import numpy as np
import pytest
import torch
from moe_oracle import layer

import warploom as wl

MOE = [
    ("x", lambda x: x.tolist(), TypeError, "x must be a tensor, not list"),
    ("x", lambda x: x[0, 0], ValueError, r"x has shape \[\]"),
    ("gate_up", lambda w: w.half(), TypeError, "gate_up has dtype torch.float16, but must be torch.bfloat16"),
    ("gate_up", lambda w: w[0], ValueError, r"gate_up has shape \[32, 64\], but must be \[experts, 2 \* I, H\]"),
    ("gate_up", lambda w: w.mT, ValueError, "pass one that is stored .* as gate_up.mT"),
    ("gate_up", lambda w: w[:, :31], ValueError, r"must be \[experts, 2 \* I, 64\] to match x$"),
    ("gate_up", lambda w: wl.quantize(w[0], "fp8"), ValueError, r"gate_up has shape \[32, 64\]"),
    ("gate_up", lambda w: wl.sparsify(w[0], (16, 16)), ValueError, r"gate_up has shape \[32, 64\]"),
    ("down", lambda w: w[1:], ValueError, r"down has shape \[7, 64, 16\], but must be \[8, 64, 16\]"),
    ("down", lambda w: wl.quantize(w, "w8a8").to("meta"), ValueError, "down is on meta"),
    ("ids", lambda ids: ids.float(), TypeError, "ids has dtype torch.float32"),
    ("ids", lambda ids: ids[:, 0], ValueError, r"ids has shape \[3\], but must be x's \[3\] and then top_k"),
    ("ids", lambda ids: ids[1:], ValueError, r"ids has shape \[2, 2\]"),
    ("weights", lambda w: w.double(), TypeError, "weights has dtype torch.float64"),
    ("weights", lambda w: w[:, :1], ValueError, r"weights has shape \[3, 1\], but must be \[3, 2\]"),
    ("activation", lambda _: "swish", ValueError, "activation is 'swish', but must be one of relu"),
    ("activation", lambda _: ["silu"], ValueError, r"activation is \['silu'\]"),
    ("alpha", lambda _: 0.0, ValueError, "alpha is 0.0, but must be above 0"),
    ("limit", lambda _: "7", TypeError, "limit must be a number, not str"),
    ("up_offset", lambda _: [1], TypeError, "up_offset must be a number, not list"),
    ("interleaved", lambda _: "no", TypeError, "interleaved must be True or False"),
    ("gate_up_bias", lambda _: 1.0, TypeError, "gate_up_bias must be a tensor, not float"),
    ("down_bias", lambda _: torch.zeros(8, 64, device="meta"), ValueError, "down_bias is on meta"),
    ("residual", lambda _: torch.zeros(3, 64), TypeError, "residual has dtype torch.float32"),
    ("shared", lambda _: torch.zeros(3, 64), TypeError, "shared must be a pair of gate_up and down, not Tensor"),
    ("shared_gate", lambda _: torch.zeros(1, 64), TypeError, "shared must be a pair .* not NoneType"),
]
GROUPED = [
    ("x", lambda x: x[None], ValueError, r"x has shape \[1, 3, 64\], but must be \[rows, K\]"),
    ("weight", lambda w: w.mT, ValueError, "pass a weight that is stored .* as weight.mT"),
    ("ends", lambda ends: ends.tolist(), TypeError, "ends must be a tensor, not list"),
    ("ends", lambda ends: ends[1:], ValueError, r"ends has shape \[7\], but must be \[8\]"),
    ("ends", lambda ends: ends.to("meta"), ValueError, "ends is on meta"),
]
ROUTE = [
    ("logits", lambda logits: logits.long(), TypeError, "logits has dtype torch.int64"),
    ("logits", lambda logits: logits[0, 0], ValueError, r"logits has shape \[\]"),
    ("top_k", lambda _: 0, ValueError, "top_k is 0, but must be from 1 to logits' 64 experts"),
    ("top_k", lambda _: 65, ValueError, "top_k is 65"),
    ("top_k", lambda _: 2.0, TypeError, "top_k must be a whole number, not float"),
    ("top_k", lambda _: True, TypeError, "not bool"),
    ("renormalize", lambda _: "no", TypeError, "renormalize must be True or False"),
    ("score", lambda _: "tanh", ValueError, "score is 'tanh', but must be one of softmax, sigmoid"),
    ("bias", lambda _: torch.zeros(64, device="meta"), ValueError, "bias is on meta, but logits is on"),
    ("groups", lambda _: 5, ValueError, "groups is 5, but must divide logits' 64 experts"),
    ("groups", lambda _: 64, ValueError, "top_k is 2, but must be from 1 to the top groups' 1 experts"),
    ("top_groups", lambda _: 2, ValueError, "top_groups is 2, but must be from 1 to the 1 groups"),
    ("group_top", lambda _: 65, ValueError, "group_top is 65, but must be from 1 to a group's 64 experts"),
    ("scale", lambda _: "2", TypeError, "scale must be a number, not str"),
]


@pytest.mark.parametrize(
    ("operator", "name", "spoil", "error", "message"),
    [
        (operator, *case)
        for operator, cases in [("moe", MOE), ("grouped_linear", GROUPED), ("route", ROUTE)]
        for case in cases
    ],
)
def test_a_bad_argument_is_named(device, operator, name, spoil, error, message):
    call = layer(device, 3, hidden=64, inner=16)
    call = {
        "moe": call,
        "grouped_linear": {"x": call["x"], "weight": call["gate_up"], "ends": torch.arange(8, device=device) // 2},
        "route": {"logits": call["x"], "top_k": np.int64(2)},
    }[operator]
    getattr(wl, operator)(**call)  # so that a remembered plan is in play
    bad, before = call | {name: spoil(call.get(name))}, wl.stats()
    with pytest.raises(error, match=message):
        getattr(wl, operator)(**bad)
    assert wl.stats() == before


def test_arguments_that_do_not_fit_the_others(device):
    call = layer(device, 3, hidden=64, inner=16)
    x, gate_up, down, before = call["x"], call["gate_up"], call["down"], wl.stats()
    for more, message in [
        ({"out": down[0, :12].view(3, 64)}, "out overlaps down"),
        ({"out": x[1:]}, r"out has shape \[2, 64\], but must be \[3, 64\]"),
        ({"gate_up_bias": down[:, 0]}, r"gate_up_bias has shape \[8, 16\], but must be \[8, 32\]"),
        ({"shared": (gate_up[0, 1:], down[0])}, r"shared's gate_up has shape \[31, 64\], but must be \[32, 64\]"),
        ({"shared": (gate_up[0], down[0]), "shared_gate": x[0]}, r"shared_gate has shape \[64\]"),
        ({"shared": (gate_up[0], down[0]), "down": down[1:]}, "down has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            wl.moe(**call | more)
    assert wl.stats() == before


def test_too_many_pairs_are_refused_at_once(device):
    call = layer(device, 1, hidden=64, inner=16)
    with pytest.raises(ValueError, match="ids has 2147483648 elements, above the limit"):
        wl.moe(**call | {name: call[name].expand(2**30, -1) for name in ("x", "ids", "weights")})


def test_the_bare_operator_checks_a_quantised_weights_parts(device):
    call, ends = layer(device, 3, hidden=64, inner=16, scheme="fp8"), torch.arange(8, device=device)
    data, scales = call["gate_up"].data, call["gate_up"].scales
    for parts, name, message in [
        ([data, scales[:, 1:]], "fp8", "weight's scales has shape"),
        ([data], "fp8", "a weight in fp8 has 2 parts, not 1"),
        ([data, scales], "2:4", "weight has dtype torch.float8_e4m3fn"),
        ([data, scales], "int3", "the weight's format is 'int3'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            torch.ops.warploom.grouped_linear(call["x"], parts, name, data.shape, ends)
