"""The safetensors files of a checkpoint: what their headers say, and reading one tensor."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, find_adapter_config_file
from transformers.utils.hub import cached_file, cached_files

from warploom.models.spec import unsupported

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
_LENGTH_BYTES = 8  # a file begins with its header's length
_BUFFER_BYTES = 1 << 24


class Stored(NamedTuple):
    file: str
    key: str
    offset: int
    dtype: Any  # PyTorch's, or else the header's name for it
    shape: tuple[int, ...]

    def read(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
        """Through a small buffer. safetensors would map the file, and the host would come to hold all that is read."""
        values = torch.empty(math.prod(self.shape), dtype=dtype or self.dtype, device=device)
        if values.is_meta:
            return values.view(self.shape)
        buffer = torch.empty(min(len(values) * self.dtype.itemsize, _BUFFER_BYTES), dtype=torch.uint8, device="cpu")
        with Path(self.file).open("rb") as file:
            file.seek(self.offset)
            for part in values.split(_BUFFER_BYTES // self.dtype.itemsize):
                piece = buffer[: len(part) * self.dtype.itemsize]
                if file.readinto(piece.numpy().data) != len(piece):
                    raise OSError(f"{self.file} has been cut short, at {self.key}")
                part.copy_(piece.view(self.dtype))
        return values.view(self.shape)


def _files(name: str, config: Any, revision: str | None) -> list[str]:
    """Those that `from_pretrained` would read."""
    if find_adapter_config_file(name, revision=revision):
        raise unsupported(f"the PEFT adapter that {name} holds: merge it first")
    chosen = getattr(config, "transformers_weights", None)
    if chosen and (Path(chosen).is_absolute() or ".." in Path(chosen).parts):
        raise ValueError(f"transformers_weights is {chosen!r}, which is not a file of {name}")
    for each in (choices := [chosen] if chosen else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]):
        if file := cached_file(name, each, revision=revision, _raise_exceptions_for_missing_entries=False):
            break
    else:
        raise OSError(f"{name} has {'no' if chosen else 'neither'} {' nor '.join(choices)}")
    if not each.endswith(".json"):
        return [file]
    try:
        parts = sorted(set(json.loads(Path(file).read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot load the weights of {name}: its {each} is damaged") from error
    return cached_files(name, parts, revision=revision) or []


def headers(name: str, config: Any, revision: str | None = None) -> dict[str, Stored]:
    """Every tensor of a name or folder, by its key."""
    found = {}
    for path in _files(name, config, revision):
        try:
            with safe_open(path, "numpy") as checked, Path(path).open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
                keys, start = checked.keys(), file.tell()
        except SafetensorError as error:
            raise ValueError(f"cannot load the weights of {name}: {Path(path).name}: {error}") from error
        for key in keys:
            dtype, shape, (offset, _) = (header[key][field] for field in ("dtype", "shape", "data_offsets"))
            found[key] = Stored(path, key, start + offset, _DTYPES.get(dtype, dtype), tuple(shape))
    return found
