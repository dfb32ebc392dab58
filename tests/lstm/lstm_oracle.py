"""nn.LSTM in fp64 is the truth, and in the same dtype it sets the error that is allowed."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from traps import assert_accurate

import warploom as wl


def pair(device, inputs, hidden, dtype=torch.float16, **options):
    """An nn.LSTM and ours. Its recurrent weights are enlarged, so that a misplaced h shows."""
    torch.manual_seed(0)
    stock = torch.nn.LSTM(inputs, hidden, device=device, dtype=dtype, **options).requires_grad_(False)
    for name, weight in stock.named_parameters():
        weight *= 2 if "weight_hh" in name else 1
    return stock, wl.LSTM.from_torch(stock)


def normal(lstm, *shape):
    return torch.randn(shape, dtype=lstm.weight_ih_l0.dtype, device=lstm.weight_ih_l0.device)


def state(lstm, *batch):
    """Far outside [-1, 1], where no later h lies."""
    return tuple(3 * normal(lstm, lstm.num_layers * (1 + lstm.bidirectional), *batch, lstm.hidden_size) for _ in "hc")


def packed(lstm, lengths, *, enforce_sorted=False):
    x = normal(lstm, max(lengths), len(lengths), lstm.input_size)
    return pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted)


def flat(results):
    y, (h, c) = results
    return y.data if isinstance(y, PackedSequence) else y, h, c


def same(got, expected):
    return all(map(torch.equal, flat(got), flat(expected)))


def check(stock, ours, x, hx=None):
    before, results = wl.stats(), ours(x, hx)
    assert wl.stats().fallbacks == before.fallbacks
    exact = copy.deepcopy(stock).double()(x.double(), hx and tuple(part.double() for part in hx))
    for got, theirs, right in zip(flat(results), flat(stock(x, hx)), flat(exact), strict=True):
        assert (got.shape, got.dtype, got.device) == (theirs.shape, theirs.dtype, theirs.device)
        assert_accurate(got, theirs, right)
    return results
