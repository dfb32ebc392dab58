"""Times the linear layers of five models, none of which is in `warploom bench`, against cuBLAS. Needs a Hopper GPU."""

from collections.abc import Iterator
from statistics import geometric_mean

import torch

from warploom.bench import timing
from warploom.bench.runner import check
from warploom.bench.suite import Random
from warploom.bench.suites.gemm import plain

# Hidden size, width of q, width of k and v together, inner size, and whether the MLP is gated.
MODELS = {
    "Qwen2.5-7B": (3584, 3584, 1024, 18944, True),
    "Gemma-2-9B": (3584, 4096, 4096, 14336, True),
    "Phi-3-mini": (3072, 3072, 6144, 8192, True),
    "Mistral-Nemo": (5120, 4096, 2048, 14336, True),
    "GPT-2 XL": (1600, 1600, 3200, 6400, False),
}
ROWS = {"decode": (1, 16), "prefill": (128, 512, 4096)}
ROUNDS = 5


def shapes(model: str, rows: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    hidden, q, kv, inner, gated = MODELS[model]
    layers = (q + kv, hidden), (hidden, q), (inner * (1 + gated), hidden), (hidden, inner)
    return ((m, n, k) for m in rows for n, k in layers)


def speed_up(shape: tuple[int, int, int]) -> float:
    case = plain(Random(torch.bfloat16, "cuda"), *shape)
    sets = [case.inputs() for _ in range(timing.sets_to_rotate(case.elements * torch.bfloat16.itemsize))]
    error, allowed = check(case, sets[0])
    if not error <= allowed:
        raise SystemExit(f"{shape} is off by {error:.3g}, where {allowed:.3g} is allowed")
    rivals = {"ours": case.ours, **case.peers}
    times = timing.medians({name: timing.graph_clock(function, sets) for name, function in rivals.items()}, ROUNDS)
    return times["cublas"] / times["ours"]


def main() -> None:
    for model in MODELS:
        for phase, rows in ROWS.items():
            ratios = {shape: speed_up(shape) for shape in shapes(model, rows)}
            worst = min(ratios, key=ratios.__getitem__)
            print(f"{model}, {phase}: {geometric_mean(ratios.values()):.2f}x; worst {ratios[worst]:.2f}x at {worst}")


if __name__ == "__main__":
    main()
