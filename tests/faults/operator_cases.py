"""One call of each operator, on each of its paths that has scratch or a kernel of its own."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from attention.attention_inputs import dense, indices, paged
from delta import delta_oracle
from lstm import lstm_oracle
from moe import moe_oracle
from torch.utils._pytree import tree_leaves
from traps import fenced
from voxels import voxels_oracle
from weights import weights_oracle

import warploom as wl
from warploom.ops.norm.api import add_norm


class Case(NamedTuple):
    function: Callable
    given: tuple  # its arguments, of which the first is floating-point and reaches the result
    held: tuple = ()  # what else it reads that a caller may write

    def __call__(self):
        return self.function(*self.given)

    def tensors(self):
        return *self.given, *self.held


def linear(device, m):
    def function(x, weight, gain):
        return wl.linear(x, weight, norm=wl.Norm.rms(gain, 1e-5))

    make = partial(fenced, device=device)
    return Case(function, (make(m, 16384), make(128, 16384, scale=2**-7), make(16384)))


def norm(device):
    given = fenced(300, 4096, device=device), fenced(4096, device=device)
    return Case(lambda x, gain: wl.Norm.rms(gain, 1e-5)(x), given)


def added_norm(device):
    def function(x, gain, total):
        return add_norm(total.clone(), x, wl.Norm.rms(gain, 1e-5), None, wl.Norm.rms(gain, 1e-5))

    return Case(function, (*norm(device).given, fenced(300, 4096, device=device)))


def packed_weight(device, form, m):
    """A sparse weight's tensors are private. A quantised one shares its caller's."""
    weight = weights_oracle.make(form, 128, 4096, device).weight
    if isinstance(weight, wl.QuantizedWeight):
        weight = wl.QuantizedWeight(weight.data.contiguous(), weight.scales, weight.scheme, block=weight.block)
    held = tree_leaves(weight) if isinstance(weight, wl.QuantizedWeight) else ()
    return Case(lambda x: wl.linear(x, weight), (fenced(m, 4096, device=device),), tuple(held))


def experts(device):
    return Case(wl.moe, tuple(moe_oracle.layer(device, 7).values()))


def grouped(device):
    call = moe_oracle.layer(device, 7)
    return Case(wl.grouped_linear, (call["x"], call["gate_up"], indices(device, range(8))))


def convolution(device, n, c, size, k, window):
    make = partial(fenced, dtype=torch.float16, device=device)
    x, weight = make(n, size, size, c), make(k, window, window, c, scale=c**-0.5 / window)
    return Case(partial(wl.conv2d, padding="same"), (x.movedim(3, 1), weight.movedim(3, 1), make(k)))


def sparse_convolution(device):
    """The weight is packed into scratch."""
    voxels, (features, weight, bias) = wl.voxel_map(voxels_oracle.cloud(device, 300), 3), voxels_oracle.layer(device)
    return Case(lambda x, *rest: wl.sparse_conv3d(x, voxels, *rest), (features, weight.contiguous(), bias))


def recurrence(device):
    stock, ours = lstm_oracle.pair(device, 64, 64)
    given = lstm_oracle.normal(stock, 9, 5, 64), *lstm_oracle.state(stock, 5)
    return Case(lambda x, *hx: ours(x, hx)[0], given, tuple(ours.parameters()))


def delta_net(device):
    """Each call gets states of its own, since it writes them."""
    call = delta_oracle.layer(device, [40, 1], dims=(16, 16))
    names = "v", "q", "k", "gate", "a", "b", "slots", "sources", "query_starts", "a_log", "dt_bias", "norm_weight"

    def function(*given):
        pools = {name: given[0].new_ones(call[name].shape, dtype=call[name].dtype) for name in ("conv_state", "state")}
        return wl.gated_delta_net(**dict(zip(names, given, strict=False)), **pools, conv_weights=given[len(names) :])

    return Case(function, tuple(each.clone() for each in (*map(call.get, names), *call["conv_weights"])))


def attention(device):
    return Case(wl.attention, dense(device, 1, 3000))


def paged_attention(device):
    return Case(wl.paged_attention, tuple(paged(device, [6000, 70, 300]).values()))


def latent_attention(device):
    call = paged(device, [6000, 70, 300], kv_heads=1, ratio=16, value_dim=512, latent=True)
    return Case(lambda q, qv, *cache: wl.paged_attention(q, *cache, qv=qv), tuple(call.values()))


def route(device):
    return Case(lambda logits: torch.cat(wl.route(logits, 2), -1), (fenced(37, 8, device=device),))


CASES = {
    "linear, few": partial(linear, m=1),
    "linear, many": partial(linear, m=300),
    "norm": norm,
    "norm, added": added_norm,
    "weights, w8a16": partial(packed_weight, form="w8a16", m=3),
    "weights, fp8": partial(packed_weight, form="fp8", m=300),
    "weights, fp8 blocks": partial(packed_weight, form="fp8_blocks", m=3),
    "weights, 2:4": partial(packed_weight, form="two_four", m=3),
    "weights, blocks": partial(packed_weight, form="block_sparse", m=300),
    "attention": attention,
    "paged_attention": paged_attention,
    "paged_attention, latent": latent_attention,
    "route": route,
    "grouped_linear": grouped,
    "moe": experts,
    "conv2d, split": partial(convolution, n=3, c=512, size=4, k=136, window=3),
    "conv2d, packed": partial(convolution, n=3, c=5, size=11, k=40, window=3),
    "conv2d, stem": partial(convolution, n=3, c=3, size=32, k=64, window=7),
    "sparse_conv3d": sparse_convolution,
    "gated_delta_net": delta_net,
    "lstm, resident": recurrence,
    "lstm, step by step": recurrence,
}


def names(*operators):
    return [name for name in CASES if name.partition(",")[0] in operators]


def assert_near(got, expected, name):
    """For another plan, which may add in another order: a step of bf16 at the largest value."""
    assert (got.float() - expected.float()).abs().max() <= 2**-7 * expected.abs().max().float(), name
