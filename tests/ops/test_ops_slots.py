"""Each operator's `launch` puts its addresses and numbers in the slots where its plan looks for them."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from attention.attention_inputs import dense, paged, rope
from faults import operator_cases
from faults.operator_cases import Case
from torch.utils._pytree import tree_leaves

import warploom as wl
from warploom.ops import dispatch, fallback
from warploom.ops.norm.api import add_norm
from warploom.ops.sample.api import sample, sample_adjusted, score
from warploom.runtime import launch
from warploom.runtime.alarm import Alarm
from warploom.runtime.arguments import Address, Number, TensorMap
from warploom.runtime.target import H100


def appending(device, counts):
    call, turn = paged(device, [300, 70], counts, append=True), rope(device, 300, 64)
    gains = [torch.ones(call["q"].shape[-1]) for _ in "qk"]
    options = {"rope": turn, "qk_norm": [wl.Norm.rms(gain, 1e-5) for gain in gains], "softcap": 30.0}
    return Case(lambda *_: wl.paged_attention(**call, **options), (*call.values(), *gains, turn.cos, turn.sin))


def append_kv(device):
    call = paged(device, [300, 70], append=True)
    return Case(wl.append_kv, (call["k"], call["v"], call["k_pages"], call["v_pages"], torch.arange(2)))


def rotation(device):
    turn = rope(device, 9, 64)
    return Case(turn, (torch.zeros(5, 2, 64, dtype=torch.bfloat16), torch.arange(5)), (turn.cos, turn.sin))


def added_norm(_):
    total, x, gains = torch.zeros(3, 2, 64, dtype=torch.bfloat16).unbind()
    norms = [wl.Norm.rms(gain, 1e-5) for gain in gains]
    return Case(lambda *_: add_norm(total, x, norms[0], None, norms[1]), (total, x, *gains))


def sampling(_):
    words, seen = partial(torch.zeros, dtype=torch.int32), torch.zeros(2, 8, dtype=torch.uint8)
    return Case(sample, (torch.zeros(2, 64, dtype=torch.half), words(2, 8), seen, words(2, 2)))


def adjusting(device):
    logits, _, seen, out = sampling(device).tensors()
    return Case(sample_adjusted, (logits, out.new_zeros(2, 14), seen, out, torch.zeros(2, 64), out.new_zeros(2, 2)))


def scoring(_):
    words = partial(torch.zeros, dtype=torch.int32)
    return Case(score, (torch.zeros(2, 64, dtype=torch.half), words(2), words(2), words(2, 41)))


CASES = operator_cases.CASES | {
    "route": lambda _: Case(partial(wl.route, top_k=2), (torch.zeros(37, 8, dtype=torch.half),)),
    "attention, lse": lambda device: Case(partial(wl.attention, return_lse=True), dense(device, 9, 30)),
    "paged_attention, decode": partial(appending, counts=None),
    "paged_attention, prefill": partial(appending, counts=[200, 3]),
    "append_kv": append_kv,
    "rope": rotation,
    "sample": sampling,
    "sample, adjusted": adjusting,
    "sample, scored": scoring,
    "norm, added": added_norm,
}
del CASES["lstm, step by step"]  # which is the other LSTM, unless a test forces its path


@pytest.fixture
def reads(monkeypatch):
    """Calls on the CPU go as far as their launches. For each pointer in those: its address, and its element's size."""
    seen = []

    def record(made, device, addresses, numbers, stream):
        for _, blank in made.arguments.blanks:
            if isinstance(blank, Number):
                assert blank.slot < len(numbers)
            elif isinstance(blank, Address | TensorMap):
                pointer = blank.matrix if isinstance(blank, TensorMap) else blank
                seen.append((addresses[pointer.slot], pointer.dtype.itemsize))

    monkeypatch.setattr(dispatch, "describe", lambda _: H100)
    monkeypatch.setattr(dispatch, "_cache", launch.RunnerCache())
    monkeypatch.setattr(launch, "cuda", SimpleNamespace(device_count=lambda: 1, current_raw_stream=lambda _: 0))
    monkeypatch.setattr(launch, "allocate", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    monkeypatch.setattr(launch, "detours", [record])
    monkeypatch.setattr(Alarm, "address", lambda *_: 0)
    return seen


@pytest.mark.parametrize("name", CASES)
def test_cold_and_warm_calls_hand_the_kernels_every_tensor_as_its_own_type(name, reads, monkeypatch):
    cases = []
    for _ in "cold", "warm":
        torch.manual_seed(0)  # a block-sparse weight's shapes follow from its values
        cases.append(CASES[name]("cpu"))
    monkeypatch.setattr(fallback, "has_kernel", lambda *_, **__: True)
    for case in cases:
        reads.clear()
        results = [result for result in tree_leaves(case()) if result is not None]
        for tensor in *case.tensors(), *results:
            assert (tensor.data_ptr(), tensor.element_size()) in reads
        monkeypatch.setattr(fallback, "has_kernel", lambda *_, **__: pytest.fail("the second call was not warm"))
