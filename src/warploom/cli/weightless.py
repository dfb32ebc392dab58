"""Quantising and calling a model whose weights were never written.

They may hold anything, NaN included, and take no room until they are written. So nothing here reads or writes one.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import warploom as wl
from warploom.attributes import temporarily
from warploom.models.weights import meta_twin
from warploom.patching import quantized


def plan_only(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Have one of warploom's operators plan its call, and return zeros."""
    args, kwargs = tree_map_only(Tensor, meta_twin, (args, kwargs))
    return tree_map_only(Tensor, partial(torch.zeros_like, device="cpu"), operator(*args, **kwargs))


def _unwritten(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")


def _blank(weight: Tensor, scheme: str) -> Any:
    """Laid out as `wl.quantize` would."""
    return tree_map_only(Tensor, _unwritten, wl.quantize(meta_twin(weight), scheme))


def optimize(model: nn.Module, quantize: str | None) -> None:
    """`wl.optimize` itself chooses the layers, so they are those that it would choose in the loaded model."""
    with temporarily(quantized, "check_finite", lambda name, weight: None), temporarily(quantized, "quantize", _blank):
        wl.optimize(model, quantize=quantize)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Models run eagerly in this block, and their quantised layers only plan."""
    with (
        torch.compiler.set_stance("force_eager"),
        temporarily(quantized, "linear", partial(plan_only, quantized.linear)),
        temporarily(quantized, "moe", partial(plan_only, quantized.moe)),
    ):
        yield
