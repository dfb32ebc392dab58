"""Latency of 20 small operators at batches from 1 to 64, eager and graphed: python benchmarks/graphed.py"""

import random
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import warploom as wl

WIDTH, MAX_BATCH, CALLS, ROUNDS = 256, 64, 500, 6


class Block(nn.Module):
    """Five operators."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.activation = nn.GELU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.activation(self.up(self.norm(x))))


def chain() -> nn.Module:
    return nn.Sequential(*(Block() for _ in range(4))).to("cuda", torch.float16).eval()


def latencies(functions: dict[str, Callable[[torch.Tensor], object]]) -> dict[str, np.ndarray]:
    """Microseconds from the call until its result is ready. The functions take turns; round 0 is dropped."""
    inputs = [torch.randn(rows, WIDTH, device="cuda", dtype=torch.float16) for rows in range(1, MAX_BATCH + 1)]
    wait, times = torch.cuda.current_stream().synchronize, {name: [] for name in functions}
    for seed in range(ROUNDS + 1):
        batches = random.Random(seed).choices(inputs, k=CALLS)
        for name, function in functions.items():
            for x in batches:
                start = time.perf_counter()
                function(x)
                wait()
                times[name].append(time.perf_counter() - start)
    return {name: np.array(seconds[CALLS:]) * 1e6 for name, seconds in times.items()}


if __name__ == "__main__":
    model = chain()
    runs = {"graphed": wl.graphed(model, MAX_BATCH), "with watch=": wl.graphed(model, MAX_BATCH, watch=[model])}
    with torch.inference_mode():
        for run in runs.values():
            run.warmup(torch.randn(8, WIDTH, device="cuda", dtype=torch.float16))
        measured = latencies({"eager": model, **runs})
    print(torch.cuda.get_device_name())
    for name, times in measured.items():
        print(f"{name}: mean {times.mean():.1f} us, 99th percentile {np.percentile(times, 99):.1f} us")
