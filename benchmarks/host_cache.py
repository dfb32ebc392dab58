"""The time to a first token whose prefix is recomputed, in host memory or on the GPU: python benchmarks/host_cache.py

A new prompt fills the cache before each try, so a prefix that comes back must also push as many pages out.
"""

import argparse
import statistics
import time

import torch
import transformers
from engine import COMMON, SIZES

import warploom as wl

TRIES, SPARE_TOKENS = 9, 16
PLACES = {"recomputed": (1, 0), "in host memory": (1, 3), "on the GPU": (3, 0)}  # prompts that each cache holds


def milliseconds(engine: wl.Engine, tokens: int) -> float:
    (prompt, *others), times = torch.randint(COMMON["vocab_size"], (1 + TRIES, tokens + 1)).tolist(), []
    engine.generate([prompt], max_new_tokens=1)
    for other in others:
        engine.generate([other], max_new_tokens=1)
        start = time.perf_counter()
        engine.generate([prompt], max_new_tokens=1)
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
    print(f"Llama-{arguments.size} on {torch.cuda.get_device_name()}, a prefix of {arguments.tokens:,} tokens")
    times = {}
    for where, (device, host) in PLACES.items():
        with wl.Engine(model, max_batch=1, kv_cache_bytes=device * room, host_cache_bytes=host * room) as engine:
            times[where] = milliseconds(engine, arguments.tokens)
        print(f"{where}: {times[where]:.1f} ms, {times['recomputed'] / times[where]:.1f} times as soon", flush=True)


if __name__ == "__main__":
    main()
