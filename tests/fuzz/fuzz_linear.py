"""wl.linear, with every option and form of weight, and wl.Norm."""

import torch
from fuzz_bounds import Ball, normalised, product
from fuzz_case import ACTIVATIONS, BF, FLOAT, HALF, SPECIALS
from fuzz_memory import LAYOUTS
from torch.utils._pytree import tree_leaves
from weights_oracle import ACTIVATIONS as EIGHT_BITS, VARIANTS, make

import warploom as wl

EPILOGUES = {  # each runs on tensors and on balls alike
    "capped": lambda h, a: (h * (1 / 30)).tanh() * 30 + a,
    "gate": lambda h, a: (h * a).sigmoid() * h,
    "clamped": lambda h, a: h.clamp(-1, 2) * a + h * 0.5,
}
SCALED_ROWS = 32  # up to which bf16's RMSNorm may round x times the gain, in place of its result


def keep_stored(case, name, weight):
    for tensor in tree_leaves(weight):
        case.memory.keep(name, tensor)
    return weight


def _weights(case, form, heights, k):
    """The blocks, and what they stand for together."""
    if form != "dense":
        made = [make(form, n, k, case.device, case.dtype) for n in heights]
        return [keep_stored(case, "weight", block.weight) for block in made], torch.cat([block.dense for block in made])
    blocks = [case.weight("weight", n, k, depth=k) for n in heights]
    return blocks, torch.cat(blocks)


def _input(case, x, norm, scheme):
    """What the product sees."""
    if norm is None:
        return Ball.of(x)
    seen = normalised(x, norm)
    if case.dtype is BF and not norm._centre and scheme not in EIGHT_BITS and x[0, ..., 0].numel() <= SCALED_ROWS:
        return Ball.of(seen.value, seen.radius + torch.finfo(BF).eps / 2 * (seen.value.abs() + seen.radius))
    return seen.rounded(case.dtype)


def _sizes(case, gated):
    """The leading shape, the blocks' heights and K."""
    if case.large:
        m, n, k = case.size("m", 1500, 3000), case.size("n", 1700, 2600, 16), case.size("k", 64, 400, 8)
    else:
        m = case.size("m", *case.option("rows", (1, 8), (9, 16), (17, 32), (40, 400), (40, 400)))
        n, k = case.size("n", 8, 500, 16), case.size("k", *case.option("depth", (4, 300), (100, 2100)), 8)
    blocks = case.option("blocks", 1, 1, 1, 2, 2 if gated else 3)
    heights = [2 * n] if gated and blocks == 1 else [n] * 2 if gated else [n, 72, 136][:blocks]
    return (2, -(-m // 2)) if case.chance("batched", 0.2) else (m,), heights, k


def linear(case, form="dense"):
    form = case.option("variant", *VARIANTS) if form == "variant" else form
    gated, activation = case.chance("gated", 0.3), case.option("activation", None, None, *ACTIVATIONS)
    rows, heights, k = _sizes(case, gated)
    shape, scheme = (*rows, sum(heights) // (1 + gated)), case.note("form", form).removesuffix("_blocks")
    x, (weights, dense) = (
        case.fresh("x", *rows, k, specials=SPECIALS),
        _weights(case, form, case.note("heights", heights), k),
    )
    norm, fast = case.norm("norm", k) if case.chance("norm", 0.4) else None, form == "fp8" and case.chance("fast", 0.4)
    h = product(_input(case, x, norm, scheme), dense, case.dtype, k, scheme=scheme, fast=fast)
    if form in ("two_four", "block_sparse"):  # whose zeros may or may not be multiplied
        h = h.unless(~x.isfinite().all(-1, keepdim=True))

    bias = case.parameter("bias", case.normal(sum(heights)), 0.6)
    h = h if bias is None else h + bias
    if bias is not None and len(heights) > 1 and case.chance("bias in blocks"):
        bias = bias.split(heights)
    h = h[..., : shape[-1]].activated(activation) * h[..., shape[-1] :] if gated else h.activated(activation)

    scale = case.option("scale", None, None, "number", "columns")
    if scale:
        scale = (
            case.vary("factor", 0.5, -3.0, 1e-3)
            if scale == "number"
            else case.parameter("scale", case.normal(shape[-1]))
        )
        h = h * scale

    residual, out, dtype = None, None, case.option("out_dtype", *[case.dtype] * 4, FLOAT, HALF, BF)
    if added := case.option("residual", None, None, "whole", "one row", "in place"):
        extent = (*[1] * len(rows), shape[-1]) if added == "one row" else shape
        residual = case.fresh(
            f"residual ({added})", *extent, dtype=dtype, written=added == "in place", specials=SPECIALS
        )
        h, out = h + residual.clone(), residual if added == "in place" else None
    if out is None and case.chance("out", 0.4):
        out = case.place(
            "out", torch.full((case.calls, *shape), torch.nan, dtype=dtype, device=case.device), LAYOUTS, written=True
        )

    epilogue, operands = EPILOGUES.get(case.option("epilogue", *[None] * 6, *EPILOGUES)), ()
    if epilogue:
        extent = (shape, shape[-1:], (*rows, 1))[case.option("operand axes", 0, 1, 2)]
        operands = (case.parameter("operand", case.normal(*extent)),)
        h = epilogue(h, *operands)

    options = {"norm": norm, "activation": activation, "gated": gated, "scale": scale, "epilogue": epilogue}
    options |= {"operands": operands, "out_dtype": dtype, "fast_accumulation": fast}
    weight, constant = tuple(weights) if len(weights) > 1 else weights[0], case.chance("constant_weight")

    def call(i):
        given = {"residual": None if residual is None else residual[i], "out": None if out is None else out[i]}
        given["out"] = given["residual"] if out is residual else given["out"]
        return wl.linear(x[i], weight, bias, **options, **given, constant_weight=constant)

    results = case.run("linear" if form == "dense" else f"linear, {form}", call)
    case.expect("result", results if out is None else out, h, dtype)


def norm(case):
    rows = case.size("rows", 2000, 5000) if case.large else case.size("rows", 1, 40)
    width = case.size("width", 2, 1000 if case.large else 20000, 8)
    x = case.fresh("x", *(2,) * case.chance("batched", 0.3), rows, width, specials=SPECIALS)
    layer = case.norm("norm", width)
    case.expect("result", case.run("norm", lambda i: layer(x[i])), normalised(x, layer))
