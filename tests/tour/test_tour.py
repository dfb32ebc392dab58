"""One ragged call of each kernel family and route, against the CPU's reference: the quick run for scripts/sanitize.

Inputs are made on the CPU, so that no other library's kernel has to be loaded under the tool.
"""

import copy

import pytest
import torch
from delta import delta_oracle
from four_bit_oracle import four_bit
from torch.utils._pytree import tree_leaves, tree_map

import warploom as wl
from warploom.ops.checksum.api import checksum
from warploom.ops.conv.api import ConvCall
from warploom.ops.dispatch import dispatch
from warploom.ops.sample.api import sample, sample_adjusted, score
from warploom.ops.sample.choice import ADJUSTMENT, CHOICE, SCORE_WORDS

BF = torch.bfloat16


def normal(*shape, scale=1.0):
    return (torch.randn(shape) * scale).to(BF)


def weight(*shape):
    return normal(*shape, scale=shape[-1] ** -0.5)


def image(*shape, scale=1.0):
    return normal(*shape, scale=scale).contiguous(memory_format=torch.channels_last)


def normed(x, w, gain):
    return wl.linear(x, w, norm=wl.Norm.rms(gain, 1e-5), activation="silu", gated=True)


def product(rows, pack=lambda w: w):
    """Three rounds of tiles at most, and a last one that is ragged both ways."""
    return lambda: (wl.linear, normal(rows, 640), pack(weight(392, 640)), normal(392))


def quantised(scheme):
    return lambda w: wl.quantize(w, scheme)


def two_four(w):
    return wl.sparsify(w * torch.tensor([1, 0, 0, 1]).repeat(w.shape[1] // 4), "2:4")


def blocks(w):
    return wl.sparsify(w * (torch.arange(w.shape[1]) // 128 % 2), (128, 128))


def mixture(tokens, pack=lambda w: w):
    def layer(x, logits, gate_up, down):
        return wl.moe(x, gate_up, down, *wl.route(logits, 2))

    return lambda: (
        layer,
        normal(tokens, 128),
        torch.randn(tokens, 5),
        *map(pack, (weight(5, 256, 128), weight(5, 128, 128))),
    )


def attention(queries, keys):
    return lambda: (lambda *qkv: wl.attention(*qkv, causal=True), normal(2, 4, queries, 64), *normal(2, 2, 2, keys, 64))


def latent_decode():
    def step(q, latents, *indices):
        return wl.paged_attention(q, latents, latents[..., :512], *indices)

    indices = torch.randperm(200).view(2, 100), torch.tensor([1599, 150])
    return step, normal(2, 16, 576), normal(200, 16, 1, 576), *indices


def paged(counts, **options):
    def step(q, k, v, pages, table, lengths, starts, angles):
        rope = wl.Rope(*angles)
        return wl.paged_attention(q, *pages, table, lengths, query_starts=starts, k=k, v=v, rope=rope, **options), pages

    def make():
        tokens, angles = sum(counts), torch.rand(1600, 32)
        starts = torch.tensor([0, *counts]).cumsum(0) if tokens > len(counts) else None
        cache = normal(2, 200, 16, 2, 64), torch.randperm(200).view(2, 100), torch.tensor([1599, 150])
        return step, normal(tokens, 4, 64), *normal(2, tokens, 2, 64), *cache, starts, (angles.cos(), angles.sin())

    return make


def convolution(channels, stride, layout=image, size=19):
    def layer(x, w, var):
        h = wl.conv2d(x, w, None, stride, 1, batch_norm=(var, var, None, None, 1e-5), activation="relu")
        return wl.conv2d(x, w, var, stride, 1, residual=h)

    return lambda: (layer, layout(3, channels, size, 21), layout(72, channels, 3, 3, scale=0.1), torch.rand(72) + 1)


def bytes_convolution():
    def layer(x, w, scale):
        options = {"activation": "relu", "channels_last": True, "residual_scale": 0.5, "out_dtype": torch.uint8}
        return dispatch(ConvCall(x, w, residual=x, scale=scale, padding=(1,) * 4, **options))

    x, w = (
        torch.randint(256, (3, 19, 21, 64), dtype=torch.uint8),
        torch.randint(-9, 9, (64, 3, 3, 64), dtype=torch.int8),
    )
    return layer, x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), torch.full((64,), 2.0**-9)


def voxels(stride):
    def layer(x, sites, w):
        return wl.sparse_conv3d(x, wl.voxel_map(sites, 3, stride=stride), w)

    sites = (torch.arange(2 * 12**3).view(2, 12, 12, 12) % 5 == 0).nonzero()
    return lambda: (layer, normal(len(sites), 24), sites, normal(40, 24, 3, 3, 3, scale=0.1))


def lstm(hidden):
    return lambda: (lambda net, x: net(x), wl.LSTM.from_torch(torch.nn.LSTM(24, hidden).to(BF)), normal(4, 9, 24))


def delta_net(counts):
    def step(call):
        return wl.gated_delta_net(**call), call["state"][call["slots"]]

    return lambda: (step, delta_oracle.layer("cpu", counts, ragged=max(counts) > 1))


def sampling():
    def greedy(logits, choices, seen, out):
        sample(logits, choices, seen, out)
        return out

    rows = CHOICE.pack(0, 0, 0, 0, 0, 0, 0) + CHOICE.pack(1, 0.9, 1, 0, 7, 1.1, 0)
    return (
        greedy,
        torch.randn(2, 3001).to(BF) + 9 * torch.eye(2, 3001, dtype=BF),
        torch.frombuffer(bytearray(rows), dtype=torch.int32).view(2, -1),
        torch.full((1, 376), 0x55, dtype=torch.uint8),
        torch.zeros(2, 2, dtype=torch.int32),
    )


def adjusting():
    def scored(logits, choices, seen, out, offsets, masks):
        scores = out.new_zeros(2, SCORE_WORDS)
        sample_adjusted(logits, choices, seen, out, offsets, masks)
        score(logits, out[:, 0], out.new_full((2,), 21), scores)
        return out, scores[:, 1::2], scores.view(torch.float32)[:, ::2]

    _, logits, choices, seen, out = sampling()
    asked = torch.frombuffer(
        bytearray(ADJUSTMENT.pack(1, 2, 0, 3000, 30, 0) + ADJUSTMENT.pack(1, 2, -1, 0, 0, -1)), dtype=torch.int32
    )
    masks = torch.full((1, 94), 0x55555555, dtype=torch.int32)
    return scored, logits, torch.cat([choices, asked.view(2, -1)], 1), seen, out, torch.randn(1, 3008), masks


CALLS = {
    "few rows": product(3),
    "tiles": product(257),
    "many tiles": lambda: (wl.linear, normal(4200, 72), weight(1100, 72)),
    "gathered weight": lambda: (wl.linear, normal(70, 65), weight(67, 65)),
    "resident norm": lambda: (normed, normal(3, 640), weight(400, 640), normal(640)),
    "streamed norm": lambda: (normed, normal(31, 640), weight(400, 640), normal(640)),
    "norm kernel": lambda: (normed, normal(130, 640), weight(400, 640), normal(640)),
    **{
        f"{name} {rows}": product(rows, quantised(name))
        for name in ("w8a16", "w8a8", "fp8", "w4a16", "mxfp4")
        for rows in (1, 257)
    },
    **{f"{pack.__name__} {rows}": product(rows, pack) for pack in (two_four, blocks) for rows in (1, 257)},
    "experts, few": mixture(3),
    "experts, many": mixture(500),
    "experts, fp8": mixture(500, quantised("fp8")),
    "experts, activation order": mixture(500, lambda w: four_bit("int4_ragged", w.shape, "cpu")[0]),
    "grouped": lambda: (wl.grouped_linear, normal(300, 72), weight(3, 40, 72), torch.tensor([0, 131, 300])),
    "prefill": attention(300, 400),
    "dense decode": attention(1, 1500),
    "paged decode": paged([1, 1]),
    "paged decode, early": paged([1, 1], constant_cache=True),
    "paged prompts": paged([140, 2]),
    "latent decode": latent_decode,
    "im2col": convolution(64, 1),
    "im2col, half lines, NCHW": convolution(20, 2, normal),
    "stem": convolution(3, 2),
    "gathered image": convolution(64, 9),
    "8-bit convolution": bytes_convolution,
    "voxels": voxels(1),
    "strided voxels": voxels(2),
    "resident lstm": lstm(70),
    "stepwise lstm": lstm(2200),
    "delta net, decode": delta_net([1, 1, 1]),
    "delta net, prompts": delta_net([170, 1, 2]),
    "sampling": sampling,
    "adjusted sampling and scores": adjusting,
    "checksum": lambda: (checksum, [normal(700, 1001), normal(3)]),
}


def on_gpu(item):
    return copy.deepcopy(item).to("cuda") if hasattr(item, "to") else item


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_agrees_with_the_reference(name):
    """Only a coarse check that the work was done: each operator's own tests hold it to the accuracy rule."""
    function, *arguments = CALLS[name]()
    before = wl.stats()
    found = function(*tree_map(on_gpu, arguments))
    assert wl.stats().launches > before.launches and wl.stats().fallbacks == before.fallbacks
    for got, expected in zip(tree_leaves(found), tree_leaves(function(*arguments)), strict=True):
        assert (got.cpu().float() - expected.float()).norm() <= 0.03 * expected.float().norm()
