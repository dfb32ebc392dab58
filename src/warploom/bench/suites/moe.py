"""A routed layer of gated experts, against PyTorch's grouped GEMM, eager and under Inductor."""

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench import Refusal
from warploom.bench.suite import Case, Random, Suite, Variant, inductor
from warploom.torch_private import aten


def one_by_one(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    rows = x.new_empty(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, -1)
        rows[tokens, choices] = F.linear(F.silu(gate) * up, down[expert])
    return (rows * weights[..., None]).sum(1).to(x.dtype)


def grouped(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    sorted_ids, pairs = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = aten.grouped_mm(x[pairs // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    rows = aten.grouped_mm(F.silu(gate) * up, down.mT, ends)
    inverse = torch.empty_like(pairs).index_put_((pairs,), torch.arange(ids.numel(), device=x.device))
    return (rows[inverse.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


def layer(random: Random, tokens: int, experts: int, top_k: int, hidden: int, inner: int) -> Case:
    if top_k > experts:
        raise Refusal(f"a token cannot choose {top_k} of {experts} experts")
    if random.dtype is not torch.bfloat16:
        raise Refusal("the peers' grouped GEMM can be captured only in bfloat16")

    def inputs() -> tuple[Tensor, ...]:
        scores, ids = torch.randn(tokens, experts, device=random.device).topk(top_k)
        stacks = random(experts, 2 * inner, hidden, std=hidden**-0.5), random(experts, hidden, inner, std=inner**-0.5)
        return random(tokens, hidden), *stacks, ids, scores.softmax(-1)

    busy = experts * (1 - (1 - top_k / experts) ** tokens)  # as expected of uniform routing
    return Case(
        inputs=inputs,
        ours=wl.moe,
        peers={"grouped_mm": grouped, "inductor": inductor(grouped)},
        flops=6 * tokens * top_k * hidden * inner,
        elements=round(3 * busy * hidden * inner) + 2 * tokens * hidden,
        stock=one_by_one,
    )


_SHAPES = [(16, 128, 8, 2048, 768), (4096, 128, 8, 2048, 768), (2048, 8, 2, 4096, 14336)]
MOE = Suite("TxExKxHxI", {"plain": Variant(layer, _SHAPES)})
