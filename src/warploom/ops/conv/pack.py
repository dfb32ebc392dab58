"""The launch that puts an image or a filter in the layout that the GEMM reads."""

import torch

from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR_BYTES, Layout
from warploom.runtime.plan import Constants, Launch, assemble

THREADS = 256
BATCH = 4  # pixels in flight a thread
MOST_PIXEL_THREADS = 16  # so that the lanes of a warp fill whole sectors both as they read and as they write


def plan_pack(source: Layout, out: Layout, left: int = 0) -> Launch:
    """Both are [..., width, channels]. `out` is dense, and has the source's first pixel `left` from its edge."""
    item = torch.int16 if source.dtype.itemsize == 2 else torch.int8  # only bits move
    run = min(out.shape[-1], VECTOR_BYTES // item.itemsize)
    runs = out.shape[-1] // run
    pixel_threads = min(MOST_PIXEL_THREADS, 1 << (runs - 1).bit_length())
    constants: Constants = {"Item": item, "RUN": run, "THREADS": THREADS, "BATCH": BATCH}
    arguments = Record(
        "Arguments",
        source=view("Source", source._replace(dtype=item), general=True),
        out=Address.of(out._replace(dtype=item)),
        pixels=out.rows,
        width=source.shape[-2],
        padded_width=out.shape[-2],
        left=left,
        channels=source.shape[-1],
        runs=runs,
        pixel_threads=pixel_threads,
        along_channels=int(source.strides[-1] == 1),
    )
    kernel, packed = assemble("pack_pixels", "ops/conv/pack.cuh", constants, arguments)
    return Launch(kernel, packed, clusters=ceil_div(out.rows * pixel_threads, THREADS * BATCH), threads=THREADS)
