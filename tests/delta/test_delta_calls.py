"""Bad arguments, fallbacks and torch.compile; and that the kernels compile cleanly, which needs no GPU."""

import pytest
import torch
from delta_oracle import check, expected, layer
from test_kernels_compile import assert_clean
from torch._dynamo.testing import CompileCounterWithBackend
from traps import ON_GPU, assert_accurate

import warploom as wl

SMALL = {"dims": (16, 16)}


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: x.flatten(1), ValueError, r"q has shape \[6, 32\], but must be \[tokens, key_heads, key_dim\]"),
        ("q", lambda x: x[:, [0, 1, 0]], ValueError, "heads that divide state's 4"),
        ("k", lambda x: x[:5], ValueError, "k has shape"),
        ("v", lambda x: x.half(), TypeError, "v has dtype torch.float16"),
        ("gate", lambda x: None, TypeError, "gate must be a tensor"),
        ("a", lambda x: x[:, :2], ValueError, r"a has shape \[6, 2\], but must be \[6, 4\]"),
        ("state", lambda x: x.bfloat16(), TypeError, "state has dtype torch.bfloat16, but must be torch.float32"),
        ("state", lambda x: x[:1].expand_as(x), ValueError, "state has elements that share memory"),
        ("conv_state", lambda x: x[1:], ValueError, "conv_state has shape"),
        ("conv_weights", torch.cat, TypeError, "conv_weights must be three tensors"),
        ("conv_weights", lambda x: x[::-1], ValueError, r"conv_weights\[0\] has shape"),
        ("norm_weight", lambda x: x[1:], ValueError, "norm_weight has shape"),
        ("eps", lambda x: -x, ValueError, "eps must not be negative"),
        ("slots", lambda x: x.float(), TypeError, "slots has dtype"),
        ("sources", lambda x: x[1:], ValueError, "sources has shape"),
        ("query_starts", lambda x: None, ValueError, "without query_starts, one for each token"),
        ("query_starts", lambda x: x[1:], ValueError, "query_starts has shape"),
    ],
)
def test_a_bad_argument_is_named(device, name, change, error, message):
    call = layer(device, [5, 1], **SMALL)
    with pytest.raises(error, match=message):
        wl.gated_delta_net(**call | {name: change(call[name])})


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ({"slots": [0, 4]}, r"slots\[1\] is 4, but state has 4 slots"),
        ({"sources": [9, 1]}, r"sources\[0\] is 9"),
        ({"query_starts": [0, 7, 6]}, r"query_starts\[1\] is 7"),
        ({"query_starts": [-1, 5, 6]}, r"query_starts\[0\] is -1"),
        ({"slots": [1, 1], "sources": [-1, -1]}, "another sequence reads or writes it"),
        ({"slots": [0, 1], "sources": [0, 0]}, r"slots\[0\] is 0, but another sequence"),
    ],
)
def test_a_cpu_refuses_a_bad_index(indices, message):
    with pytest.raises(IndexError, match=message):
        wl.gated_delta_net(
            **layer("cpu", [5, 1], **SMALL) | {name: torch.tensor(each) for name, each in indices.items()}
        )


@ON_GPU
@pytest.mark.parametrize("reason", ["key_dim is 24", "width is 5", "9 value heads", "not contiguous"])
def test_what_no_kernel_takes_falls_back(device, lenient, reason):
    shapes = {"key_dim is 24": {"dims": (24, 16)}, "width is 5": {"width": 5}, "9 value heads": {"heads": (1, 9)}}
    call = layer(device, [5, 1], **shapes.get(reason, {}))
    call["state"] = call["state"].mT.contiguous().mT
    stock, exact = (expected(call, dtype)[0] for dtype in (torch.bfloat16, torch.float64))
    with pytest.warns(wl.FallbackWarning, match=reason):
        assert_accurate(wl.gated_delta_net(**call), stock, exact)


def test_one_compiled_graph_serves_other_batches_and_writes_the_states(device, monkeypatch):
    torch.compiler.reset()
    counter, eager = CompileCounterWithBackend("aot_eager"), wl.gated_delta_net
    monkeypatch.setattr(wl, "gated_delta_net", torch.compile(eager, backend=counter, fullgraph=True, dynamic=True))
    frames = set()
    for lengths in [20, 1, 2, 1, 1], [1, 40, 0, 3, 1, 2, 2]:
        call = layer(device, lengths, **SMALL)
        check({name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in call.items()})
        frames.add(counter.frame_count)
    assert len(frames) == 1 and counter.graphs[-1].code.count("torch.ops.warploom.") == 1


def test_the_kernels_compile_cleanly_and_serve_every_batch():
    def calls():
        for lengths in [3, 1], [40, 0, 2]:
            wl.gated_delta_net(**layer("cpu", lengths))
            wl.gated_delta_net(**layer("cpu", [1] * len(lengths), ragged=False))

    def all_four(kernels):
        assert len(kernels) == 4
        return list(kernels)

    assert_clean(calls, all_four)
