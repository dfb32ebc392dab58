"""The sum of a whole tensor in one launch, with the same bits every time."""

import torch

from warploom import pipeline as pl

SOURCE = """
void run(const Arguments& a) {
  __shared__ BlockScratch scratch;
  ThisGrid grid(scratch, a.grid);
  float sum = 0;
  for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < a.count; i += gridDim.x * THREADS) sum += a.x[i];
  sum = grid.sum(sum);
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.total = sum;
}
"""
PARAMETERS = {"x": torch.float32, "count": int, "total": torch.float32}
kernel = pl.Kernel("grid_sum", SOURCE, PARAMETERS, threads=512, cooperative=True)

if __name__ == "__main__":
    print("ptxas's complaints:", kernel.compile())
    if torch.cuda.is_available():
        x, total = torch.rand(10_000_000, device="cuda"), torch.empty((), device="cuda")
        kernel(kernel.resident_blocks(), x=x, count=len(x), total=total)
        kernel.check()
        print("total is right:", torch.allclose(total, x.double().sum().float()))
