"""wl.Engine's decoding rate on Llama 3's architectures, with random weights: python benchmarks/engine.py [SCHEME ...]

A rate comes from the difference in wall-clock time between a long and a short answer, which leaves out the prefill.
"""

import argparse
import time

import torch
import transformers

import warploom as wl

SIZES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
BATCHES, PROMPT, SHORT, LONG, TRIES = (1, 32), 128, 32, 160, 3
CACHE_BYTES = 4 << 30


def seconds(engine: wl.Engine, batch: int, tokens: int) -> float:
    prompts = torch.randint(COMMON["vocab_size"], (batch, PROMPT)).tolist()  # new ones, so that no prefix is cached
    start = time.perf_counter()
    engine.generate(prompts, max_new_tokens=tokens, temperature=0, ignore_eos=True)
    return time.perf_counter() - start


def tokens_a_second(engine: wl.Engine, batch: int) -> float:
    long, short = (min(seconds(engine, batch, tokens) for _ in range(TRIES)) for tokens in (LONG, SHORT))
    return batch * (LONG - SHORT) / (long - short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=["bf16", "w8a16", "w8a8", "fp8", "w4a16"], help="default: all")
    parser.add_argument("--size", choices=SIZES, default="8B")
    arguments = parser.parse_args()
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**COMMON, **SIZES[arguments.size])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"Llama-{arguments.size} on {torch.cuda.get_device_name()}")
    for scheme in arguments.schemes:
        quantize = None if scheme == "bf16" else scheme
        with wl.Engine(model, quantize=quantize, max_batch=max(BATCHES), kv_cache_bytes=CACHE_BYTES) as engine:
            rates = ", ".join(f"{tokens_a_second(engine, batch):,.0f} at batch {batch}" for batch in BATCHES)
        print(f"{scheme}: tokens/s {rates}", flush=True)


if __name__ == "__main__":
    main()
