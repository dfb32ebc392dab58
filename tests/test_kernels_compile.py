"""Every kernel family compiles for sm_90a with no spill, stack frame or serialised wgmma. Needs no GPU."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from four_bit_oracle import KINDS, four_bit
from gemm.launch_twin import config

import warploom as wl
from warploom.gemm.program import PRIMITIVES
from warploom.ops.attention.heads import linear_by_head
from warploom.ops.norm.api import add_norm
from warploom.runtime.arguments import Record
from warploom.runtime.compiler import CompilerError, Kernel, compile_kernel
from warploom.runtime.plan import assemble, dry_run
from warploom.runtime.target import H100


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def half(*shape):
    return empty(*shape, dtype=torch.float16)


def custom(h, rows, full, mask):
    return torch.where(mask, 30 * torch.tanh(h / 30), F.softplus(full) * rows)


M, N, K = 300, 512, 768
LAYERS = {
    "plain": lambda: wl.linear(empty(M, K), empty(N, K)),
    "residual": lambda: wl.linear(half(M, K), half(N, K), half(N), residual=half(M, N)),
    "layer norm, gelu": lambda: wl.linear(
        half(M, K), half(N, K), half(N), norm=wl.Norm.layer(half(K), half(K), 1e-5), activation="gelu"
    ),
    "rms norm, gated": lambda: wl.linear(
        empty(M, K), (empty(N, K), empty(N, K)), norm=wl.Norm.rms(empty(K), 1e-5), activation="silu", gated=True
    ),
    "transposed blocks": lambda: wl.linear(empty(M, K), (empty(K, N).T,) * 3, (empty(N), None, empty(N))),
    "fp32 result": lambda: wl.linear(
        empty(M, K), empty(N, K), activation="gelu_tanh", scale=empty(N), out_dtype=torch.float32
    ),
    "odd result": lambda: wl.linear(half(M, K), half(50257, K), half(50257)),
    "odd everything": lambda: wl.linear(
        half(M, 65), half(78, 65), half(78), norm=wl.Norm.layer(half(65), half(65), 1e-5), gated=True, residual=half(39)
    ),
    "custom epilogue": lambda: wl.linear(
        empty(M, K), empty(N, K), epilogue=custom, operands=(empty(M, 1), empty(M, N), empty(N, dtype=torch.bool))
    ),
}


def whole(*shape, dtype=torch.int32):
    return empty(*shape, dtype=dtype)


def misaligned(*shape):
    return empty(*shape[:-1], shape[-1] + 1)[..., 1:]


def dense(queries, dim, ratio, make=empty, pad=0, **options):
    q, k = (make(2, heads, length, dim + pad)[..., :dim] for heads, length in ((2 * ratio, queries), (2, 2000)))
    return wl.attention(q, k, k, **options)


def paged(tokens, dim, ratio, make=empty, fused=False, value_dim=None, **options):
    """Three sequences, which are packed if there are more tokens."""
    pages, new, table = make(9, 16, 2, dim), make(tokens, 2, dim), empty(99, dim // 2, dtype=torch.float32)
    if fused:
        options |= {"k": new, "v": new, "qk_norm": (wl.Norm.rms(make(dim), 1e-6),) * 2, "rope": wl.Rope(table, table)}
    starts = whole(4) if tokens > 3 else None
    v_pages = make(9, 16, 2, value_dim or dim)
    return wl.paged_attention(
        make(tokens, 2 * ratio, dim), pages, v_pages, whole(3, 9), whole(3), query_starts=starts, **options
    )


ATTENTION = {
    "causal 128": lambda: dense(M, 128, 4, causal=True),
    "encoder 32": lambda: dense(M, 32, 1, half, key_range=whole(2, M, 2)),
    "sinks and lse 64": lambda: dense(M, 64, 8, causal=True, window=128, sinks=empty(16), return_lse=True),
    "tall tiles 64": lambda: dense(1 << 16, 64, 4),
    "softcap 256": lambda: dense(M, 256, 2, causal=True, softcap=50.0),
    "negative scale 192": lambda: dense(M, 192, 3, half, scale=-1.0),
    "misaligned 72": lambda: dense(M, 72, 1, pad=1),
    "static cache 128": lambda: dense(1, 128, 7, key_range=whole(2, 1, 2, dtype=torch.int64)),
    "few queries 256": lambda: dense(9, 256, 2, causal=True, softcap=50.0, return_lse=True),
    "decode 64": lambda: paged(3, 64, 3, half),
    "fused decode 128": lambda: paged(3, 128, 4, fused=True),
    "fused decode 128, misaligned": lambda: paged(3, 128, 4, misaligned, fused=True),
    "fused decode 64, early": lambda: paged(3, 64, 4, fused=True, constant_cache=True),
    "fused decode 256, ratio 16": lambda: paged(3, 256, 16, fused=True, sinks=empty(32)),
    "packed 128": lambda: paged(M, 128, 4, fused=True),
    "packed 512": lambda: paged(M, 512, 8, fused=True),
    "latent decode": lambda: paged(3, 64, 16, value_dim=512, qv=empty(3, 32, 512)),
    "by head, 1 token": lambda: linear_by_head(empty(1, 16, 128), empty(16, 128, 512).mT, by_token=False),
    "by head": lambda: linear_by_head(empty(M, 16, 512), empty(16, 128, 512), by_token=True),
    "192 and 128": lambda: wl.attention(empty(2, 4, M, 192), empty(2, 4, M, 192), empty(2, 4, M, 128), causal=True),
    "append": lambda: wl.append_kv(half(M, 2, 40), half(M, 2, 40), half(9, 16, 2, 40), half(9, 16, 2, 40), whole(M)),
    "rope": lambda: wl.Rope(half(99, 10), half(99, 10), interleaved=True)(half(2, M, 4, 80), whole(M)),
}


def stored(form, *shape):
    if form == "dense":
        return empty(*shape)
    if form in KINDS:
        return four_bit(form, shape, "meta")[0]
    if form == "w8a16 of fp8":
        return wl.QuantizedWeight(empty(*shape, dtype=torch.float8_e4m3fn), empty(*shape[:-1]), "w8a16")
    if form in ("2:4", "blocks"):
        return wl.sparsify(empty(*shape), form if form == "2:4" else (128, 128))
    if form == "fp8 blocks":
        scales = empty(*shape[:-2], shape[-2] // 128, shape[-1] // 128, dtype=torch.float32)
        return wl.QuantizedWeight(empty(*shape, dtype=torch.float8_e4m3fn), scales, "fp8", block=(128, 128))
    return wl.quantize(empty(*shape), form.removeprefix("fast "))


def packed(form, **options):
    return wl.linear(empty(M, K), stored(form, N, K), fast_accumulation=form == "fast fp8", **options)


FUSIONS = {
    "rms norm, gated": lambda form: packed(form, norm=wl.Norm.rms(empty(K), 1e-5), activation="silu", gated=True),
    "residual": lambda form: packed(form, bias=empty(N), residual=empty(M, N)),
    "fp16": lambda form: wl.linear(half(M, K), stored(form, N, K)),
    "gated residual": lambda form: packed(
        form, bias=empty(N), activation="silu", gated=True, residual=empty(M, N // 2)
    ),
    "odd experts": lambda form: wl.grouped_linear(empty(M, 65), stored(form, 8, 77, 65), whole(8)),
    "experts": lambda form: wl.moe(
        empty(M, K), stored(form, 8, 2 * N, K), stored(form, 8, K, N), whole(M, 2), empty(M, 2)
    ),
}
PACKED = [
    *product(("w8a16", "w8a8", "fp8", "fast fp8", "fp8 blocks", "2:4", "blocks"), ("rms norm, gated", "residual")),
    *product(("dense", "w8a16", "w8a8", "fp8 blocks"), ("experts",)),
    *product(("dense", "w8a8"), ("odd experts",)),
    ("fp8", "gated residual"),
    ("int4", "rms norm, gated"),
    ("int4_32", "residual"),  # with fp16 scales
    ("int4_64", "fp16"),  # and fp32 ones
    ("mxfp4", "experts"),
    ("w8a16 of fp8", "residual"),
]


def fullest(kernels):
    """The GEMMs with the most accumulators, which are the first to spill: for small M and large, gated and not."""
    configs = {kernel: config(kernel) for kernel in kernels if kernel.name == "gemm"}

    def size(kernel):
        tile, mma = configs[kernel].Tile, configs[kernel].Mma
        return mma.BLOCKS * (tile.M if mma.SWAP_AB else tile.N * tile.PARTS), tile.M * tile.N, kernel

    tiles = ((configs[kernel].Tile, kernel) for kernel in sorted(configs, key=size))
    return list({(tile.SMALL_M, tile.PARTS): kernel for tile, kernel in tiles}.values())


def assert_clean(call, sample=list, **options):
    with dry_run(H100, **options) as every:
        call()
    kernels = sample(every)
    assert kernels
    with ThreadPoolExecutor(2) as pool:
        for kernel, compiled in zip(kernels, pool.map(compile_kernel, kernels), strict=True):
            assert compiled.cubin.startswith(b"\x7fELF")
            assert "registers" in compiled.log, "ptxas's report is missing, so nothing was checked"
            assert not compiled.defects, kernel.source[:1200]
            assert "warning" not in compiled.log


@pytest.mark.parametrize("layer", LAYERS)
def test_linear_with_any_number_of_rows(layer):
    assert_clean(LAYERS[layer])


@pytest.mark.parametrize(("form", "fusion"), PACKED)
def test_quantised_sparse_and_grouped_gemms(form, fusion):
    assert_clean(lambda: FUSIONS[fusion](form), fullest)


def test_gathers_for_activation_order():
    def calls():
        for x in empty(M, K), half(M, 77), empty(M, 40000):
            wl.linear(x, stored("int4_ordered", 16, x.shape[1]))
        FUSIONS["odd experts"]("int4_ordered")

    assert_clean(calls, lambda every: [each for each in every if each.name == "gather_columns"], every_size=False)


@pytest.mark.parametrize("width", [64, 77, 1024, 4096, 5001, 16384, 40000])
def test_norms(width):
    wide = empty(width, dtype=torch.float32)
    norms = wl.Norm.rms(half(width), 1e-5), wl.Norm.layer(half(width), half(width), 1e-5), wl.Norm.layer(wide, wide, 0)
    assert_clean(lambda: [norm(half(M, width)) for norm in norms])
    assert_clean(lambda: add_norm(half(M, width), half(M, width), norms[0], wide[:1], norms[0]))


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(case):
    assert_clean(ATTENTION[case], every_size=False)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_epilogue_primitive(name):
    def epilogue(h, other):
        return h.trace.apply(name, *(h, other, h)[: PRIMITIVES[name].arity])

    assert_clean(lambda: wl.linear(half(32, K), half(64, K), epilogue=epilogue, operands=(half(64),)), every_size=False)


def test_an_omitted_argument_takes_no_bytes_and_a_misspelt_one_does_not_compile():
    def asking(name):
        entry = f"""static_assert(PRESENT<decltype(Arguments::rows)> && !PRESENT<decltype(Arguments::{name})>);
        extern "C" __global__ void ask() {{}}"""
        kernel, packed = assemble("ask", "include/types.cuh", {}, Record("Arguments", bias=None, rows=7), entry)
        assert len(packed.data) == 4
        return kernel

    compile_kernel(asking("bias"))
    with pytest.raises(CompilerError, match='no member "bais"'):
        compile_kernel(asking("bais"))


def test_the_gate_sees_a_stack_frame():
    source = """extern "C" __global__ void indexed(int* p) {
      int values[64];
      for (int i = 0; i < 64; i++) values[i] = p[i];
      for (int i = 0; i < p[64]; i++) values[p[i + 66]] += i;
      p[0] = values[p[65]];
    }"""
    assert "stack frame" in compile_kernel(Kernel("indexed", source)).defects[0]
