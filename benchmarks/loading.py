"""What loading a GPTQ checkpoint of Llama-8B's shape takes, in time and memory: python benchmarks/loading.py

It writes random weights to a temporary folder, and so reads them from the operating system's cache.
"""

import argparse
import json
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers
from engine import COMMON, SIZES
from safetensors.torch import save_file

from warploom.models.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.models.families import describe
from warploom.models.loader import load
from warploom.models.shard import Shard

GROUP, MIB = 128, 1 << 20


def write(folder: Path, config: transformers.LlamaConfig, ordered: bool) -> tuple[int, int]:
    """Returns the bytes of all the tensors, and of one layer's."""
    files, sizes = {}, {}
    for param in describe(config).params():
        if "proj" in param.name:
            rows, columns = param.shape
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
            parts = {
                "qweight": torch.empty(columns // 8, rows, dtype=torch.int32).random_(),
                "qzeros": torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32),
                "scales": torch.rand(columns // GROUP, rows).half(),
                "g_idx": ((order if ordered else torch.arange(columns)) // GROUP).int(),
            }
        else:
            parts = {"weight": torch.ones(param.shape, dtype=torch.float16)}
        tensors = {param.name.removesuffix("weight") + role: tensor for role, tensor in parts.items()}
        save_file(tensors, folder / f"{param.name}.safetensors")
        files |= dict.fromkeys(tensors, f"{param.name}.safetensors")
        sizes[param.name] = sum(tensor.nbytes for tensor in tensors.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": ordered}
    config.save_pretrained(folder)
    return sum(sizes.values()), sum(size for name, size in sizes.items() if name.startswith("model.layers.0."))


def resident() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) * 1024


@torch.inference_mode()
def measure(folder: Path) -> str:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    host, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            host.append(resident())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = load(Checkpoint(str(folder)), Shard(), None)
    kept = model, Decoder(model, 1)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    done.set()
    torch.cuda.empty_cache()
    held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    reserved, most = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    del kept
    return (
        f"{seconds:.1f} s; GPU {held / MIB:.0f} MiB ({reserved / MIB:.0f} reserved), at most {peak / MIB:.0f} "
        f"({most / MIB:.0f}); host at most {(max(host) - host[0]) / MIB:.0f} MiB more"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--act-order", action="store_true")
    arguments = parser.parse_args()
    for layers in 1, arguments.layers:  # the first also loads PyTorch's kernels
        config = transformers.LlamaConfig(**COMMON, **SIZES["8B"] | {"num_hidden_layers": layers}, dtype="float16")
        with tempfile.TemporaryDirectory() as folder:
            whole, layer = write(Path(folder), config, arguments.act_order)
            print(f"{layers} layers of {layer / MIB:.0f} MiB, {whole / MIB:.0f} in all: {measure(Path(folder))}")


if __name__ == "__main__":
    main()
