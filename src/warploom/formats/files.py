"""`wl.save_weights` and `wl.load_weights`: weights of any format in one safetensors file.

A plain tensor keeps its name. Any other weight is a tensor NAME.PART for each of its format's parts.
The header's metadata has "warploom_format", the version, and "warploom_weights", JSON of each NAME's format and shape.
"warploom_checksum" covers that JSON and every tensor. A file that has none is read without.
A file has the oldest version that can hold its formats, so that older readers open all that they can.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from warploom.formats.api import Handle, unwrap, wrap
from warploom.formats.format import Shape, WeightFormat
from warploom.formats.packed import PackedWeight
from warploom.formats.registry import FORMATS
from warploom.formats.tensor import dense_of
from warploom.runtime.arguments import C_TYPES
from warploom.runtime.checks import MAX_EXTENT, check_tensor
from warploom.runtime.files import replacing

VERSION = max(each.version for each in FORMATS.values())
_PLAIN_DTYPES = (*C_TYPES, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64)


def _keys(name: str, format: WeightFormat) -> list[str]:
    return [f"{name}.{part.name}" for part in format.parts]


def _gather(weights: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of weights by name, not {type(weights).__name__}")
    tensors: dict[str, Tensor] = {}
    entries: dict[str, Any] = {}
    for name, weight in weights.items():
        if not isinstance(name, str):
            raise TypeError(f"weights has the key {name!r}, but its keys must be strings")
        if isinstance(weight, Handle):
            packed = unwrap(weight)
            entries[name] = {**packed.format.header, "shape": packed.shape}
            parts = dict(zip(_keys(name, packed.format), packed.parts, strict=True))
        else:
            check_tensor(f"weights[{name!r}]", weight, _PLAIN_DTYPES)
            parts = {name: dense_of(weight)}
        if weight.device.type == "meta":
            raise ValueError(f"weights[{name!r}] is on the meta device, and so has no values to save")
        if taken := parts.keys() & {*tensors, "__metadata__"}:
            raise ValueError(f"weights[{name!r}] would be stored as {min(taken)!r}, a name that is taken")
        tensors |= parts
    return tensors, entries


def _checksum(entries: str, names: Iterable[str], read: Callable[[str], Tensor]) -> str:
    total = zlib.crc32(entries.encode())
    for name in sorted(names):
        tensor = read(name)
        total = zlib.crc32(json.dumps([name, str(tensor.dtype), tensor.shape]).encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def save_weights(weights: Mapping[str, Tensor | Handle], path: str | os.PathLike[str]) -> None:
    """Write a dict of quantised, sparse and plain `weights` to the safetensors file `path`, whole or not at all."""
    tensors, entries = _gather(weights)
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in seen else tensor  # safetensors refuses tied weights
        seen.add(address)
    version = max((unwrap(weights[name]).format.version for name in entries), default=1)
    metadata = {"format": "pt", "warploom_format": str(version), "warploom_weights": json.dumps(entries)}
    metadata["warploom_checksum"] = _checksum(metadata["warploom_weights"], tensors, tensors.__getitem__)
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:  # its word for a full disk too
            raise OSError(error) from error


def _parse(entry: Any) -> tuple[WeightFormat, Shape]:
    (format,) = (each for each in FORMATS.values() if each.header.items() <= entry.items())
    if not all(type(size) is int and 0 <= size <= MAX_EXTENT for size in entry["shape"]):
        raise ValueError
    return format, tuple(entry["shape"])


def _entries(metadata: dict[str, str]) -> dict[str, tuple[WeightFormat, Shape]]:
    version = metadata.get("warploom_format", "")
    if not version.isdecimal() or int(version) < 1:
        raise ValueError("it was not written by wl.save_weights; for a checkpoint's tensors see wl.QuantizedWeight")
    if int(version) > VERSION:
        raise ValueError(f"it has format version {version}, and this warploom reads up to {VERSION}; upgrade warploom")
    try:
        return {name: _parse(entry) for name, entry in json.loads(metadata["warploom_weights"]).items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("its list of weights is damaged") from None


def _read(file: Any, device: torch.device) -> dict[str, Any]:
    """Each tensor is copied before it is checked: the file's own memory would change if the file did."""
    metadata = file.metadata() or {}
    entries, plain = _entries(metadata), set(file.keys())
    weights: dict[str, Any] = {}
    for name, (format, shape) in entries.items():
        keys = _keys(name, format)
        if missing := set(keys) - plain:
            raise ValueError(f"it lacks the tensor {min(missing)!r}")
        parts = tuple(file.get_tensor(key).clone() for key in keys)
        try:
            weights[name] = wrap(PackedWeight(format, parts, shape).validated().to(device))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name!r} is damaged: {error}") from None
        plain -= set(keys)
    if twice := plain & weights.keys():
        raise ValueError(f"it has two weights named {min(twice)!r}")
    wanted = metadata.get("warploom_checksum")
    if wanted is not None and wanted != _checksum(metadata["warploom_weights"], file.keys(), file.get_tensor):
        raise ValueError(
            "it is damaged: its contents do not match its checksum (a program that edits it on purpose must drop "
            "warploom_checksum from its metadata)"
        )
    return weights | {name: file.get_tensor(name).to(device, copy=True) for name in sorted(plain)}


def load_weights(path: str | os.PathLike[str], *, device: torch.device | str | int = "cpu") -> dict[str, Any]:
    """What `wl.save_weights` wrote to `path`, on `device`. A damaged, foreign or newer file raises ValueError."""
    place = torch.device(device)
    Path(path).open("rb").close()  # Python's errors name the file, and safetensors' do not
    try:
        with safe_open(os.fspath(path), "pt") as file:
            return _read(file, place)
    except SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is truncated, or not a safetensors file ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
