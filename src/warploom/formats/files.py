"""`wl.save_weights` and `wl.load_weights`: weights of any form in one safetensors file.

A plain tensor keeps its name. Any other weight is the tensors NAME.data and NAME.SIDE for each of its form's sides.
The header's metadata has "warploom_format", the version, and "warploom_weights", JSON of each NAME's form and shape.
"warploom_checksum" covers that JSON and every tensor. A file that has none is read without.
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

from warploom.formats.reference import assemble
from warploom.formats.sparse import PACKINGS
from warploom.formats.stored import QUANTISED, Stored
from warploom.gemm.problem import Form
from warploom.runtime.arguments import C_TYPES
from warploom.runtime.checks import MAX_EXTENT, check_tensor
from warploom.runtime.files import replacing

VERSION = 1
_PLAIN_DTYPES = (*C_TYPES, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64)


def _parts(name: str, kind: str) -> list[str]:
    return [f"{name}.{part}" for part in ("data", *(("scales",) if kind in QUANTISED else PACKINGS[kind].SIDES))]


def _gather(weights: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of weights by name, not {type(weights).__name__}")
    tensors: dict[str, Tensor] = {}
    forms: dict[str, Any] = {}
    for name, weight in weights.items():
        if not isinstance(name, str):
            raise TypeError(f"weights has the key {name!r}, but its keys must be strings")
        if isinstance(weight, Stored):
            kind, block_scales, _ = weight._form
            forms[name] = {"form": kind, "block_scales": block_scales, "shape": weight._shape}
            parts = dict(zip(_parts(name, kind), (weight._data, *weight._sides), strict=True))
        else:
            check_tensor(f"weights[{name!r}]", weight, _PLAIN_DTYPES)
            parts = {name: weight}
        if weight.device.type == "meta":
            raise ValueError(f"weights[{name!r}] is on the meta device, and so has no values to save")
        if taken := parts.keys() & {*tensors, "__metadata__"}:
            raise ValueError(f"weights[{name!r}] would be stored as {min(taken)!r}, a name that is taken")
        tensors |= parts
    return tensors, forms


def _checksum(forms: str, names: Iterable[str], read: Callable[[str], Tensor]) -> str:
    total = zlib.crc32(forms.encode())
    for name in sorted(names):
        tensor = read(name)
        total = zlib.crc32(json.dumps([name, str(tensor.dtype), tensor.shape]).encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def save_weights(weights: Mapping[str, Tensor | Stored], path: str | os.PathLike[str]) -> None:
    """Write quantised, sparse and plain weights, by name, to a safetensors file. It is replaced whole or not at all."""
    tensors, forms = _gather(weights)
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in seen else tensor  # safetensors refuses tied weights
        seen.add(address)
    metadata = {"format": "pt", "warploom_format": str(VERSION), "warploom_weights": json.dumps(forms)}
    metadata["warploom_checksum"] = _checksum(metadata["warploom_weights"], tensors, tensors.__getitem__)
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:  # its word for a full disk too
            raise OSError(error) from error


def _forms(metadata: dict[str, str]) -> dict[str, Any]:
    version = metadata.get("warploom_format", "")
    if not version.isdecimal() or int(version) < 1:
        raise ValueError("it was not written by wl.save_weights; for a checkpoint's tensors see wl.QuantizedWeight")
    if int(version) > VERSION:
        raise ValueError(f"it has format version {version}, and this warploom reads up to {VERSION}; upgrade warploom")
    try:
        forms = json.loads(metadata["warploom_weights"])
        for entry in forms.values():
            sizes = all(type(size) is int and 0 <= size <= MAX_EXTENT for size in entry["shape"])
            if not sizes or entry["form"] not in (*QUANTISED, *PACKINGS) or type(entry["block_scales"]) is not bool:
                raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("its list of weights is damaged") from None
    return forms


def _read(file: Any, device: torch.device) -> dict[str, Any]:
    """Each tensor is copied before it is checked: the file's own memory would change if the file did."""
    metadata = file.metadata() or {}
    forms, plain = _forms(metadata), set(file.keys())
    weights: dict[str, Any] = {}
    for name, entry in forms.items():
        parts = _parts(name, entry["form"])
        if missing := set(parts) - plain:
            raise ValueError(f"it lacks the tensor {min(missing)!r}")
        form, (data, *sides) = Form(entry["form"], entry["block_scales"]), (file.get_tensor(p).clone() for p in parts)
        try:
            weights[name] = assemble(form, data, sides, entry["shape"])._verified().to(device)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name!r} is damaged: {error}") from None
        plain -= set(parts)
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
    """What `wl.save_weights` wrote, on `device`. A truncated, damaged, foreign or newer file raises ValueError."""
    place = torch.device(device)
    Path(path).open("rb").close()  # Python's errors name the file, and safetensors' do not
    try:
        with safe_open(os.fspath(path), "pt") as file:
            return _read(file, place)
    except SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is truncated, or not a safetensors file ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
