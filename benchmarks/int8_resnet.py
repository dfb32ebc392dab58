"""How often wl.calibrate's top class agrees with fp32's, and its speed: python benchmarks/int8_resnet.py PHOTOS.

Each photograph gives one image, by the model's own preprocessing, and serves either to calibrate or to test. Without a
GPU the operators run their PyTorch references, and nothing is timed. It needs Pillow, and with some releases of
Transformers torchvision.
"""

import argparse
import copy
import random
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageOps

import warploom as wl
from warploom.bench.timing import graph_clock, medians

SUFFIXES = ".jpg", ".jpeg", ".png", ".webp"
CONFIDENT = 0.5  # fp32's probability for its top class


def photographs(folder: Path) -> list[Path]:
    """In a fixed, shuffled order."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    random.Random(0).shuffle(paths)
    return paths


def load_images(model: str, paths: list[Path]) -> torch.Tensor:
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    upright = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths)
    return torch.cat([processor(image, return_tensors="pt")["pixel_values"] for image in upright])


def batch_of(images: torch.Tensor, start: int, size: int, like: torch.Tensor) -> torch.Tensor:
    """Always full, so that one graph serves."""
    return images[torch.arange(start, start + size) % len(images)].to(like, memory_format=torch.channels_last)


def logits(model: torch.nn.Module, images: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    size = 64 if like.is_cuda else 2
    parts = (batch_of(images, start, size, like) for start in range(0, len(images), size))
    return torch.cat([model(part).logits.float() for part in parts])[: len(images)]


def agreement(found: torch.Tensor, exact: torch.Tensor) -> str:
    top, confident = found.argmax(1), exact.softmax(1).amax(1) > CONFIDENT
    same, near = top == exact.argmax(1), (exact.topk(5).indices == top[:, None]).any(1)
    error = (found - exact).var(1).mean().sqrt() / exact.var(1).mean().sqrt()
    return (
        f"same top class {same.sum()}/{len(same)} ({same.float().mean():.1%}), "
        f"where fp32 is confident {same[confident].sum()}/{confident.sum()}, "
        f"in fp32's top five {near.sum()}/{len(near)}; logits differ by {error:.2%}"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs, searched with its subfolders")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a Transformers classifier's name or folder")
    parser.add_argument("--calibrate", type=int, default=64, help="photographs to calibrate on (default: 64)")
    parser.add_argument("--batches", type=int, nargs="*", default=[32, 64], help="sizes to time (default: 32 64)")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    paths = photographs(arguments.photos)
    if not 0 < arguments.calibrate < len(paths):
        parser.error(f"{arguments.photos} has {len(paths)} photographs, and --calibrate must take some but not all")
    images = load_images(arguments.model, paths)
    seen, unseen = images[: arguments.calibrate], images[arguments.calibrate :]
    model = transformers.AutoModelForImageClassification.from_pretrained(arguments.model, dtype=torch.float32).to(
        device
    )
    torch.backends.cudnn.allow_tf32 = False
    rivals = {"fp16": copy.deepcopy(model).half(), "int8": wl.calibrate(model, seen.split(32)).half()}
    print(f"{rivals['int8'].report}\n\n{arguments.model} on {device}, {len(unseen)} other photographs", flush=True)
    like = torch.empty(0, device=device)
    exact = logits(model, unseen, like)
    for name, rival in rivals.items():
        rival.to(memory_format=torch.channels_last)
        rivals[name] = torch.compile(rival, backend="warploom", fullgraph=True, dynamic=False)
        print(f"{name}: {agreement(logits(rivals[name], unseen, like.half()), exact)}", flush=True)
    for batch in arguments.batches if like.is_cuda else ():
        x = batch_of(images, 0, batch, like.half())
        times = medians({name: graph_clock(rival, [(x,)]) for name, rival in rivals.items()})
        ratio = times["fp16"] / times["int8"]
        print(f"batch {batch}: fp16 {times['fp16']:.0f} us, int8 {times['int8']:.0f} us, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
