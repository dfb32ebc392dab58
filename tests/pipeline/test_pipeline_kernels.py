"""Users' own kernels, and the group primitives."""

import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from pipeline_zoo import EXAMPLES, GROUPS, everything_kernel, everything_reference, example, group_kernel

import warploom as wl
from warploom import pipeline as pl
from warploom.cli import main
from warploom.runtime.compiler import CompilerError

TILE = pl.Buffer("Tile", 16 * 128)
BOTH = pl.Role("Both")
BOXES = pl.Kernel(
    "boxes",
    """
void run(const Arguments& a) {
  const Pipe pipe = start_pipeline();
  if (Both::elect()) {
    const auto slot = Writer<Both, Tile>(pipe).acquire();
    slot.expect();
    slot.load(Box{a.matrix, 0, static_cast<int>(a.N)});
  }
  const auto slot = Reader<Both, Tile>(pipe).wait();
  for (int row = 0; row < 16; row++)
    a.out[row * LANES + threadIdx.x] = slot.data<Tile, float>()[swizzle<128>(row * 128 + threadIdx.x * 4) / 4];
}""",
    {"N": int, "matrix": pl.TensorMap(torch.float32, 16, 32), "out": torch.float32},
    pipeline=pl.Pipeline("one box", BOTH.loads(TILE), BOTH.reads(TILE)),
)


def test_the_test_kernels_compile_cleanly():
    kernels = [BOXES, everything_kernel(), *(group_kernel(level, 96) for level in GROUPS)]
    assert [kernel.compile() for kernel in kernels] == [[]] * len(kernels)


@pytest.mark.parametrize("name", ["double_buffer", "grid_sum"])
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_examples_run(name, on_gpu):
    if on_gpu:
        output = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True, check=True)
        assert output.stdout.endswith("True\n")
    else:
        assert example(name)["kernel"].compile() == []


def test_a_kernel_sees_the_tma_and_wgmma_helpers_with_no_include():
    body = "void run(const Arguments& a) { mma_wait<0>(); Bytes{a.x, 16}.prefetch(); a.x[0] = slab_descriptor(SLAB); }"
    assert pl.Kernel("includes", body, {"x": torch.int64}, threads=32).compile() == []


def test_a_kernel_may_have_helpers_named_like_the_internal_ones():
    source = "INLINE float not_a_number() { return 0; }\nvoid run(const Arguments& a) { a.x[0] = not_a_number(); }"
    assert pl.Kernel("own_names", source, {"x": torch.float32}, threads=32).compile() == []


def test_kernels_reach_barriers_only_through_the_generated_types():
    package = Path(wl.__file__).parent
    kernels = [path for path in package.rglob("*.cuh") if not path.is_relative_to(package / "include")]
    assert len(kernels) > 5
    assert not [path for path in kernels if re.search(r"mbarrier\.|detail::|\bBarriers?\b[<{ ]", path.read_text())]


def test_a_role_cannot_use_a_buffer_against_the_declaration():
    double = example("double_buffer")
    source = double["SOURCE"].replace("Reader<Consumer, Chunk>", "Reader<Producer, Chunk>")
    with pytest.raises(CompilerError, match=r"(?s)does not have this role read this buffer.*line 15"):
        pl.Kernel("wrong", source, double["PARAMETERS"], pipeline=double["pipeline"]).compile()


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("name must be a letter", {"name": "a()"}),
        ("parameter n must be int, float", {"parameters": {"n": str}}),
        ("parameter's name must be", {"parameters": {"x; int y": torch.float32}}),
        ("must include a tensor", {"parameters": {"n": int}}),
        ("either pipeline", {"threads": None}),
        ("multiple of 32", {"threads": 48}),
        ("cluster must be from 1 to 8", {"cluster": 9}),
        ("timeout is 0, but must be above 0", {"timeout": 0}),
        ("no parameter may be named grid", {"parameters": {"grid": torch.float32}, "cooperative": True}),
    ],
)
def test_bad_definitions(message, options):
    with pytest.raises((TypeError, ValueError), match=message):
        pl.Kernel(**{"name": "k", "source": "", "parameters": {"x": torch.float32}, "threads": 32} | options)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("N must be a whole number", {"N": 1.5}),
        ("does not fit in 64 bits", {"N": 2**63}),
        ("out has dtype torch.float64", {"out": torch.zeros(512).double()}),
        ("out must be a plain dense tensor", {"out": None}),
        ("out must be contiguous", {"out": torch.zeros(1024)[::2]}),
        ("start at a multiple of 16", {"out": torch.zeros(513)[1:]}),
        ("matrix must be a matrix", {"matrix": torch.zeros(16, 33)}),
        ("out is on meta", {"out": torch.zeros(512, device="meta")}),
        ("takes N, matrix, out, but was given", {"other": 1}),
        ("only on a Hopper GPU", {}),
    ],
)
def test_bad_calls(message, changes):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        BOXES(1, **{"N": 0, "matrix": torch.zeros(16, 32), "out": torch.zeros(512)} | changes)


@pytest.mark.gpu
def test_tensor_maps_follow_each_calls_tensor():
    for first in 3, -2:
        matrix, out = torch.randn(20, 64, device="cuda")[:, 32:], torch.empty(16, 32, device="cuda")
        BOXES(1, N=first, matrix=matrix, out=out)
        assert torch.equal(out, torch.nn.functional.pad(matrix, (0, 0, 2, 0))[first + 2 :][:16])


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [[], [0], [9, 0, 0, 1, 17, 3, 0]])
def test_every_feature_together(steps):
    kernel, x = everything_kernel(), torch.randint(-9, 9, (128 * 1024,), device="cuda").float()
    out = torch.full((300, len(steps) + 1, 128), math.nan, device="cuda")
    kernel(300, x=x, steps=torch.tensor(steps, dtype=torch.int32, device="cuda"), tiles=len(steps), out=out)
    assert torch.equal(out, everything_reference(x, steps, 300))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("level", "threads", "cluster", "blocks", "mask"),
    [
        ("warp", 64, 1, 3, -1),
        ("warp", 64, 1, 3, 0x80F00105),
        ("block", 32, 1, 3, -1),
        ("block", 96, 1, 300, -1),
        ("block", 1024, 1, 3, -1),
        ("cluster", 96, 1, 3, -1),
        ("cluster", 96, 3, 6, -1),
        ("cluster", 256, 8, 400, -1),
        ("grid", 96, 1, 1, -1),
        ("grid", 96, 1, 5, -1),
        ("grid", 64, 1, 200, -1),
    ],
)
def test_groups(level, threads, cluster, blocks, mask):
    size = {"warp": 32, "block": threads, "cluster": threads * cluster, "grid": threads * blocks}[level]
    kernel, count = group_kernel(level, threads, cluster), blocks * threads
    member = torch.tensor([mask >> lane & 1 for lane in range(32)], device="cuda").bool().repeat(size // 32)

    def run(x):
        out = torch.full((count // size, size, 6), math.nan, device="cuda")
        kernel(blocks, x=x, out=out, relay=torch.empty(count, device="cuda"), size=size, mask=mask)
        kernel.check()
        return out[:, member]

    x = torch.randint(-50, 9, (count // size, size, 32), device="cuda").float() - 9  # exact sums, negative maxima
    sums, most, out = x[:, member].sum(1), x[:, member].amax(1), run(x)
    assert torch.equal(out[..., 0], sums[:, :1].expand_as(out[..., 0]))
    assert torch.equal(out[..., 1], most[:, 1:2].expand_as(out[..., 1]))
    place = torch.arange(size, device="cuda")[member]
    owner = (place % threads < 32) & (place % 32 % max(1, size // threads) == place // threads)
    assert torch.equal(out[..., 2], torch.where(owner, place % 32, -1).expand_as(out[..., 2]).float())
    assert torch.equal(out[:, owner, 3], sums[:, place[owner] % 32])
    assert torch.equal(out[:, owner, 4], most[:, place[owner] % 32])
    relayed = torch.arange(count, device="cuda").view(-1, size).roll(-33 * 20 if mask == -1 else 0, 1)
    assert torch.equal(out[..., 5], relayed[:, member].float())
    x.normal_()
    assert torch.equal(run(x), run(x))
    x[:, 0, 1] = math.nan
    assert run(x)[..., 1].isnan().all()


@pytest.mark.gpu
def test_the_grid_barrier_on_streams_threads_and_graphs():
    kernel = example("grid_sum")["kernel"]
    inputs = [torch.randint(9, (100_000,), device="cuda").float() for _ in range(2)]
    totals, graphs = [torch.zeros((), device="cuda") for _ in inputs], [torch.cuda.CUDAGraph() for _ in inputs]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, 40, x=inputs[0], count=100_000, total=totals[0]).result()
    assert totals[0] == inputs[0].sum()
    for graph, x, total in zip(graphs, inputs, totals, strict=True):
        with torch.cuda.graph(graph):
            kernel(40, x=x, count=len(x), total=total)
    streams, right = [torch.cuda.Stream() for _ in graphs], []
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, graph, x, total in zip(streams, graphs, inputs, totals, strict=True):
            with torch.cuda.stream(stream):
                x.add_(1).remainder_(9)
                graph.replay()
                right.append(total == x.sum())
    kernel.check()
    assert all(right)
    with pytest.raises(ValueError, match=f"at most {kernel.resident_blocks()}"):
        kernel(kernel.resident_blocks() + 1, x=inputs[0], count=1, total=totals[0])


@pytest.mark.gpu
def test_a_grid_barrier_that_a_block_misses_times_out_and_recovers():
    source = """void run(const Arguments& a) {
      __shared__ BlockScratch scratch;
      ThisGrid grid(scratch, a.grid);
      if (blockIdx.x != a.absent) *a.count = grid.sum(1);
    }"""
    kernel = pl.Kernel(
        "missed", source, {"count": torch.float32, "absent": int}, threads=64, cooperative=True, timeout=0.2
    )
    count = torch.zeros((), device="cuda")
    for absent in 0, 5:
        kernel(20, count=count.zero_(), absent=absent)
        with pytest.raises(pl.StuckError, match="grid barrier of missed timed out"):
            kernel.check()
        assert count == 0
        kernel(20, count=count, absent=-1)
        kernel.check()
        assert count == 20 * 64


def test_verify_finds_a_pipeline_inside_a_kernel(tmp_path, capsys):
    path = tmp_path / "inline.py"
    path.write_text((EXAMPLES / "double_buffer.py").read_text() + "del pipeline\n")
    assert main(["verify", str(path)]) == 0
    assert "double buffer" in capsys.readouterr().out
