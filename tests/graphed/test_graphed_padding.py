"""Padding never shows: where it would, each size has a graph of its own."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import warploom as wl
from warploom.cudagraphs import signature

pytestmark = [pytest.mark.usefixtures("captures"), pytest.mark.filterwarnings("error:graphed")]
close = partial(assert_close, rtol=1e-4, atol=1e-4)

SHOWING = {
    "centred rows": lambda x: x - x.mean(0),
    "softmax over the batch": lambda x: x.softmax(0),
    "mean over the length": lambda x: x.mean(1),
    "largest over the length": lambda x: x.amax(1),
    "smallest of all": lambda x: x - x.min(),
    "a slight leak": lambda x: x + 1e-5 * x.mean(0),
    "the last position's class": lambda x: x[:, -1].argmax(-1),
    "a class that seldom changes": lambda x: (x.mean((1, 2)) > 100).float(),
    "a ranking of the batch": lambda x: x[:, 0, 0].argsort(descending=True),
    "reversed": lambda x: x.flip(1),
    "scaled by the length": lambda x: x / x.shape[1],
    "positions from the end": lambda x: x + torch.arange(x.shape[1], device=x.device).flip(0)[:, None],
    "a count": lambda x: torch.ones_like(x).sum(1),
    "no batch axis": lambda x: x.sum(),
    "flattened": lambda x: x.flatten(),
    "the batch as a number": lambda x: (x, len(x)),
}


@pytest.mark.parametrize("name", SHOWING)
def test_padding_that_would_show_is_left_out(rand, captures, name):
    run = wl.graphed(function := SHOWING[name], 8, lengths=(64,), watch=[])
    run.warmup(0 * rand(7, 63, 4))
    for x in -rand(7, 63, 4).abs(), rand(5, 20, 4), rand(5, 20, 4):
        assert_close(run(x), function(x), rtol=0, atol=0)
    assert captures.count((7, 63, 4)) == captures.count((5, 20, 4)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_that_follows_the_size_is_not_taken_for_padding(device, captures, dtype):
    layers = nn.Linear(2048, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 100), nn.Softmax(-1)
    model = nn.Sequential(*layers).to(device, dtype)
    run = wl.graphed(lambda x: model(x).max(-1), watch=[model])
    run.warmup(torch.randn(3, 2048, device=device, dtype=dtype))
    for rows in range(1, 65):
        assert len(run(torch.randn(rows, 2048, device=device, dtype=dtype)).indices) == rows
    assert [rows for rows, _ in captures] == [64, 32, 16, 8, 4, 2, 1]


@pytest.mark.parametrize("scheme", [None, "w8a16", "w8a8"])
def test_our_kernels_rounding_is_not_taken_for_padding(device, captures, scheme):
    """Few rows and many take different kernels."""
    x = torch.randn(3, 9, 2048, device=device, dtype=torch.bfloat16)
    weight, fallbacks = torch.randn(128, 2048).to(x) / 32, wl.stats().fallbacks
    weight = wl.quantize(weight, scheme) if scheme else weight

    def function(x):
        q = wl.linear(x, weight).unflatten(2, (2, 64)).transpose(1, 2)
        return wl.attention(q, q, q, causal=True)

    close(wl.graphed(function, 4, lengths=(128,))(x), function(x), rtol=0.05, atol=0.05)
    assert captures == [(4, 128, 2048)] and wl.stats().fallbacks == fallbacks


def masked_mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize(
    ("function", "padded"),
    [
        (masked_mean, True),
        (lambda x, mask: (x * mask).mean(1), False),
        (lambda x, mask: (x * mask).amax(1), False),
        (lambda x, labels: x + labels.amax(1, keepdim=True), False),
    ],
)
def test_a_mask_may_hide_the_padding(rand, captures, function, padded):
    x = -rand(2, 7).abs()
    mask = torch.ones_like(x, dtype=torch.long)
    close(wl.graphed(function, lengths=(8,))(x, mask), function(x, mask))
    assert captures == [(2, 8 if padded else 7)]


def test_made_up_values_index_nothing_out_of_range(rand, device, captures):
    table, types = rand(3, 4), nn.Embedding(1, 4).to(device)

    def function(x, kinds):
        return table[x.long()] + table.index_select(0, x.long()) + types(kinds)

    x, kinds = rand(3).abs().clamp(max=2), torch.zeros(3, dtype=torch.long, device=device)
    close(wl.graphed(function)(x, kinds), function(x, kinds))
    assert captures == [(4,)]


def test_a_function_that_checks_its_values_is_given_no_others(device, captures):
    weights = torch.eye(3, device=device)
    run = wl.graphed(lambda p: torch.multinomial(p, 1))
    assert run(weights).flatten().tolist() == [0, 1, 2] and captures == [(3, 3)]


def test_a_call_shorter_than_the_functions_window_raises_as_it_does(rand, captures):
    run = wl.graphed(lambda x: x[:, 4], lengths=(16,))
    close(run(x := rand(3, 9)), x[:, 4])
    assert captures == [(4, 16)]
    with pytest.raises(IndexError):
        run(rand(3, 4))


def test_a_squeezed_length_of_one(rand):
    run = wl.graphed(lambda x: x.squeeze(1), lengths=(8,))
    for x in rand(3, 5), rand(3, 1):
        close(run(x), x.squeeze(1))


def test_exact_sizes_are_bounded(rand, captures, monkeypatch):
    monkeypatch.setattr(signature, "MAX_EXACT", 2)
    run = wl.graphed(lambda x: x.softmax(0))
    with pytest.warns(RuntimeWarning, match="2 exact sizes"):
        for rows in range(9, 17):
            close(run(x := rand(rows)), x.softmax(0))
    assert captures == [(9,), (10,), (16,)]


GATES = {  # closed, open, and the weight that the batch's mean then has
    "zero": (0.0, 1.0, lambda gate: gate),
    "one": (1.0, 0.0, lambda gate: 1 - gate),
    "saturated": (-200.0, 0.0, torch.sigmoid),
    "a view": (0.0, 1.0, lambda gate: gate[1, :1]),
    "a matrix": (0.0, 1.0, lambda gate: gate.new_ones(4) @ gate.T),
    "an integer": (0, 1, lambda gate: gate[0]),
    "false": (False, True, lambda gate: gate.float()),
    "true": (True, False, lambda gate: torch.where(gate, 0, 1)),
}


@pytest.mark.parametrize("name", GATES)
def test_padding_stays_out_when_a_gate_is_opened_in_place(rand, device, name):
    closed, opened, weight = GATES[name]
    gate, x = nn.Parameter(torch.full((4, 4), closed, device=device), requires_grad=False), rand(3, 4)
    run = wl.graphed(function := lambda x: x + weight(gate).reshape(-1)[0] * x.mean(0))
    close(run(x), x)
    gate.data.fill_(opened)
    close(run(x), function(x))


def test_a_table_that_the_function_keeps_is_made_from_its_real_weights(rand, captures):
    rates, kept, x = rand(4), [rand(0, 4)], rand(2, 5, 4)

    def function(x):
        if len(kept[0]) < x.shape[1]:
            kept[0] = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        return x + kept[0][: x.shape[1]]

    close(wl.graphed(function, lengths=(8,))(x), x + torch.arange(5, device=x.device)[:, None] * rates)
    assert captures == [(2, 8, 4)]


@pytest.mark.parametrize("family", ["Bert", "Llama", "GPT2"])
def test_a_transformers_model_is_padded_and_replayed(device, captures, monkeypatch, family):
    import transformers

    if device == "cpu":  # as it does by itself in a capture
        monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config).to(device).eval()
    run = wl.graphed(model, 4, lengths=(16,))
    for shape in (3, 9), (4, 16), (3, 5):
        tokens = torch.randint(50, shape, device=device)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        got, wanted = run(**inputs), model(**inputs)
        assert type(got) is type(wanted)
        close(dict(got), dict(wanted))
    assert captures == [(4, 16)]
