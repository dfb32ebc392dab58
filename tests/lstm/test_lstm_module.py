"""The module's life, and what it refuses."""

import copy
import pickle

import pytest
import torch
from lstm_oracle import normal, packed, pair, same, state
from torch.nn.utils.rnn import PackedSequence

import warploom as wl


def test_it_is_a_snapshot_with_the_same_state_dict(device):
    stock, ours = pair(device, 64, 64, num_layers=2, bidirectional=True)
    x = normal(stock, 4, 3, 64)
    first = ours(x)
    assert list(ours.state_dict()) == list(stock.state_dict()) and repr(ours) == repr(stock)
    stock.weight_hh_l0.neg_()
    assert (
        same(ours(x), first)
        and same(copy.deepcopy(ours)(x), first)
        and same(pickle.loads(pickle.dumps(ours))(x), first)
    )
    ours.load_state_dict(stock.state_dict())
    ours.flatten_parameters()
    assert same(ours(x), wl.LSTM.from_torch(stock)(x)) and not same(ours(x), first)


def test_it_moves_and_casts(device):
    stock, ours = pair("cpu", 64, 64, torch.float32)
    x = normal(stock, 4, 3, 64).to(device, torch.float16)
    assert same(ours.to(device, torch.float16)(x), wl.LSTM.from_torch(stock.to(device, torch.float16))(x))


def test_a_parametrised_weight_is_taken_as_it_stands():
    stock, _ = pair("cpu", 4, 6, torch.float32)
    torch.nn.utils.parametrizations.weight_norm(stock, "weight_hh_l0")
    stock.parametrizations.weight_hh_l0.original0 *= 2
    x = normal(stock, 4, 3, 4)
    torch.testing.assert_close(wl.LSTM.from_torch(stock)(x), stock(x))


def test_options_that_it_lacks():
    with pytest.raises(ValueError, match="proj_size=2"):
        wl.LSTM.from_torch(torch.nn.LSTM(4, 6, proj_size=2))
    with pytest.raises(TypeError, match="LSTM, not GRU"):
        wl.LSTM.from_torch(torch.nn.GRU(4, 6))
    stock, ours = pair("cpu", 4, 6, torch.float32, num_layers=2, dropout=0.5)
    with pytest.raises(TypeError, match="not LSTM from warploom"):
        wl.LSTM.from_torch(ours)
    x = normal(stock, 4, 3, 4)
    with pytest.raises(RuntimeError, match=r"dropout=0.5: call .eval\(\)"):
        ours(x)
    torch.testing.assert_close(ours.eval()(x), stock.eval()(x))
    assert not wl.LSTM.from_torch(stock).training


@pytest.mark.parametrize(("batch_first", "axes"), [(False, "steps, batch"), (True, "batch, steps")])
def test_a_bad_shape_is_told_the_modules_own_order(batch_first, axes):
    stock, ours = pair("cpu", 4, 6, batch_first=batch_first)
    with pytest.raises(ValueError, match=rf"must be \[{axes}, input_size\] or \[steps, input_size\]"):
        ours(normal(stock, 2, 3, 5))


def test_bad_arguments_are_named(device):
    stock, ours = pair(device, 64, 64)
    x, (h, c), rows = normal(stock, 4, 3, 64), state(stock, 3), packed(stock, [3, 2, 1]).data
    before = wl.stats()
    for error, message, *arguments in [
        (TypeError, "input must be a tensor, not list", [1.0]),
        (TypeError, "input has dtype torch.float32, but must be torch.float16", x.float()),
        (ValueError, "input is on meta, but the LSTM is on", x.to("meta")),
        (ValueError, r"input has shape \[4, 3, 63\].* input_size=64", x[..., 1:]),
        (ValueError, r"input has shape \[1, 4, 3, 64\]", x[None]),
        (ValueError, "no steps", x[:0]),
        (TypeError, "hx must be a pair", x, h),
        (TypeError, "hx must be a pair .* not a tuple of 3", x, (h, c, c)),
        (TypeError, "c_0 must be a tensor, not NoneType", x, (h, None)),
        (TypeError, "c_0 has dtype torch.float32", x, (h, c.float())),
        (ValueError, r"h_0 has shape \[1, 2, 64\], but must be \[1, 3, 64\]", x, (h[:, :2], c)),
        (ValueError, r"h_0 has shape \[1, 3, 64\], but must be \[1, 64\]", x[:, 0], (h, c)),
        (ValueError, "batch_sizes must .* never rise", PackedSequence(rows, torch.tensor([3, 1, 2]))),
        (ValueError, "batch_sizes must .* above 0", PackedSequence(rows, torch.tensor([3, 3, 0]))),
        (ValueError, "batch_sizes must .* above 0", PackedSequence(rows, torch.tensor([-1]))),
        (ValueError, "add up to 7, but its data has 6 rows", PackedSequence(rows, torch.tensor([3, 2, 2]))),
        (ValueError, "one or more steps", PackedSequence(rows, torch.tensor([], dtype=torch.int64))),
    ]:
        with pytest.raises(error, match=message):
            ours(*arguments)
    assert wl.stats() == before
