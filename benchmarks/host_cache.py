"""The time to a first token whose prefix is recomputed, in host memory or on the GPU: python benchmarks/host_cache.py

Prompts take turns in a cache that holds one of them, so each that comes back also pushes another out.
"""

import argparse
import statistics
import time

import torch
import transformers
from engine import COMMON, SIZES

import warploom as wl

PROMPTS, ROUNDS, SPARE_TOKENS = 3, 5, 64


def milliseconds(engine: wl.Engine, prompts: list[list[int]]) -> float:
    times = []
    for prompt in prompts:
        start = time.perf_counter()
        engine.generate([prompt], max_new_tokens=1, temperature=0)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument("--tokens", type=int, default=8192, help="of the prefix")
    arguments = parser.parse_args()
    context = arguments.tokens + SPARE_TOKENS
    config = transformers.LlamaConfig(**COMMON | {"max_position_embeddings": context}, **SIZES[arguments.size])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    room = context * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    prompts = torch.randint(config.vocab_size, (PROMPTS, arguments.tokens + 1)).tolist()
    print(f"Llama-{arguments.size} on {torch.cuda.get_device_name()}, a prefix of {arguments.tokens:,} tokens")
    times = {}
    for where, device, host in ("recomputed", 1, 0), ("in host memory", 1, PROMPTS), ("on the GPU", PROMPTS, 0):
        with wl.Engine(model, max_batch=1, kv_cache_bytes=device * room, host_cache_bytes=host * room) as engine:
            milliseconds(engine, prompts)
            times[where] = milliseconds(engine, prompts * ROUNDS)
        print(f"{where}: {times[where]:.1f} ms, {times['recomputed'] / times[where]:.1f} times as soon", flush=True)


if __name__ == "__main__":
    main()
