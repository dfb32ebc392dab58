"""`torch.compile(model, backend="warploom")`: linear layers, convolutions and attention on warploom."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from warploom.compiler.fusion.attention import replace_attention
from warploom.compiler.fusion.layouts import CONV
from warploom.compiler.fusion.norms import fix_epsilons
from warploom.compiler.fusion.outcome import Outcome
from warploom.compiler.fusion.rewrite import rewrite
from warploom.formats.tensor import PackedTensor
from warploom.torch_private import inductor
from warploom.torch_private.subclasses import compile_unwrapped

# Inductor would turn some small-M GEMMs into reductions, and pad others by copying their weights.
_KEPT_WHOLE = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_DEFAULTS = {"shape_padding": False}


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The Dynamo backend. `mode` and `options` are torch.compile's, and mean what they do for Inductor."""
    return compile_and_report(graph, inputs, mode, options)[0]


def compile_and_report(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> tuple[Any, list[Outcome]]:
    settings = _DEFAULTS | inductor.settings(mode, options)
    outcomes = replace_attention(graph)
    fix_epsilons(graph.graph)

    def fuse(module: GraphModule) -> None:
        outcomes.extend(rewrite(module))

    compiler = partial(inductor.compile_rewritten, settings=settings, rewrite=fuse, undecomposed=_KEPT_WHOLE)
    return compile_unwrapped(compiler, graph, inputs, PackedTensor), outcomes


vars(backend)["reset"] = inductor.free_cuda_graphs  # torch.compiler.reset calls it
inductor.prefer_channels_last(CONV)
for _operator in "linear", "norm", "attention", "masked_attention", "moe", "conv2d":
    inductor.call_directly(f"warploom.{_operator}")
