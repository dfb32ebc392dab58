"""`torch.compile(model, backend="warploom")`: linear layers, convolutions and attention on warploom."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx as inductor
from torch._inductor import config as inductor_config
from torch._inductor import ir, lowering
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import OperatorIssue
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from warploom.compiler.fusion.attention import replace_attention
from warploom.compiler.fusion.layouts import CONV
from warploom.compiler.fusion.nodes import name_of
from warploom.compiler.fusion.outcome import Outcome
from warploom.compiler.fusion.prepare import drop_empty_masks, fix_epsilons
from warploom.compiler.fusion.rewrite import rewrite

# Inductor would turn some few-row products into reductions, and pad others by copying their weights.
_KEPT_WHOLE = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_DEFAULTS = {"shape_padding": False}


class _KeepAttention(CustomGraphPass):
    """Keeps Inductor from exchanging written-out attention for SDPA: its patterns ignore scales and permutations.

    They have no switch of their own. All contain a softmax's division, so that gets the operator's other name.
    """

    def __init__(self, given: Any) -> None:
        self.callers_passes = list(given) if isinstance(given, list | tuple) else [given] if given else []

    def __call__(self, graph: Graph) -> None:
        for run in self.callers_passes:
            run(graph)
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor):
            if [name_of(item) for item in node.args] == ["exp", "sum"]:
                node.target = torch.ops.aten.true_divide.Tensor

    def uuid(self) -> str:
        """A constant will do, since the graph that keys Inductor's cache has been through all these passes."""
        return "warploom"


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The Dynamo backend. `mode` and `options` are Inductor's."""
    return _compile(graph, inputs, mode, options)[0]


def _compile(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> tuple[Any, list[Outcome]]:
    """The rewrite runs just before Inductor's code cache, which is thus keyed by its result and is never stale.

    The cache in front of that one knows nothing of the rewrite, and would mix our graphs with plain Inductor's.
    """
    patches = _DEFAULTS | torch._TorchCompileInductorWrapper(mode, options, None).config
    given = patches.get("joint_custom_pre_pass", inductor_config.joint_custom_pre_pass)
    patches["joint_custom_pre_pass"] = _KeepAttention(given)
    outcomes: list[Outcome] = []

    def lower(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        # A forward graph keeps every value that its backward graph reads, so gradients stay true.
        if not kwargs.get("is_backward"):
            outcomes.extend(rewrite(module))
        with (
            inductor_config.patch({"max_fusion_size": 1} if _may_misorder_writes(module) else {}),
            # For any other library's operator after a chain of ours, as in library.define.
            mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: str(target))),
        ):
            return inductor.compile_fx_inner(module, *args, **kwargs)

    drop_empty_masks(graph)
    outcomes += replace_attention(graph)
    fix_epsilons(graph)
    decompositions = {op: rule for op, rule in select_decomp_table().items() if op not in _KEPT_WHOLE}
    with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        compiled = inductor.compile_fx(graph, inputs, lower, config_patches=patches, decompositions=decompositions)
    return compiled, outcomes


def _may_misorder_writes(module: GraphModule) -> bool:
    """When older Inductors fuse CPU loops, they can forget that a write to an input must wait for its readers."""
    writes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return torch.__version__ < "2.13" and any(node.meta["val"].device.type == "cpu" for node in writes)


def _reset() -> None:
    """torch.compiler.reset calls this, to free the CUDA graphs of mode="reduce-overhead"."""
    if torch.cuda.is_initialized():
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def _call_directly(node: Any, write: Callable[[Any], None]) -> None:
    """Passing through the dispatcher would double an operator's host time."""
    if not V.graph.fx_wrapper:
        node.python_kernel_name += "._direct"
    write(ExternKernelAllocLine(V.graph.wrapper_code, node))


def _lower_convolution(*args: Any, **kwargs: Any) -> Any:
    """An image or weight that Inductor computes is written channels-last. One whose layout is settled is not copied."""
    for item in args:
        if isinstance(item, ir.TensorBox) and isinstance(item.data, ir.StorageBox) and len(item.get_size()) == 4:
            item.realize()
            if isinstance(item.get_layout(), ir.FlexibleLayout):
                ir.ExternKernel.require_channels_last(item)
    return lowering.fallback_handler(CONV, add_to_fallback_set=False)(*args, **kwargs)


vars(backend)["reset"] = _reset
lowering.lowerings[CONV] = _lower_convolution
for _operator in "linear", "norm", "attention", "masked_attention", "moe", "conv2d":
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.warploom.{_operator}.default"] = CustomCodegen(python=_call_directly)
