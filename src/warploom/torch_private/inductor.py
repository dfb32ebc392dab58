"""Compiling with Inductor, with a rewrite of the ATen graph just before it, and teaching it about our operators.

Importing torch 2.11's Inductor starts CUDA, which a child that is forked later cannot use.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as autograd_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, ir, lowering
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import OperatorIssue
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Interpreter

from warploom.attributes import temporarily
from warploom.torch_private.dispatcher import OpOverload, aten_name

__all__ = ["stable_topological_sort"]


def settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """What torch.compile's arguments mean to Inductor. Raises for one that it does not know."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def compile_rewritten(
    graph: GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
    rewrite: Callable[[GraphModule], None],
    undecomposed: Collection[OpOverload],
) -> Any:
    """The rewrite runs just before Inductor's code cache, which is thus keyed by its result and is never stale.

    The cache in front of that one knows nothing of the rewrite, and would mix our graphs with plain Inductor's.
    """

    def lower(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        # A forward graph keeps every value that its backward graph reads, so gradients stay true.
        if not kwargs.get("is_backward"):
            rewrite(module)
        # torch 2.11 describes any unknown operator by all that leads to it, in time exponential in the depth.
        short_errors = mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: str(target)))
        with config.patch({"max_fusion_size": 1} if _may_misorder_writes(module) else {}), short_errors:
            return compile_fx.compile_fx_inner(module, *args, **kwargs)

    keep = _KeepAttention(settings.get("joint_custom_pre_pass", config.joint_custom_pre_pass))
    patches = settings | {"joint_custom_pre_pass": keep}
    decompositions = {op: rule for op, rule in select_decomp_table().items() if op not in undecomposed}
    with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx.compile_fx(graph, inputs, lower, config_patches=patches, decompositions=decompositions)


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
            if [aten_name(getattr(item, "target", None)) for item in node.args] == ["exp", "sum"]:
                node.target = torch.ops.aten.true_divide.Tensor

    def uuid(self) -> str:
        """A constant will do, since the graph that keys Inductor's cache has been through all these passes."""
        return "warploom"


def _may_misorder_writes(module: GraphModule) -> bool:
    """When older Inductors fuse CPU loops, they can forget that a write to an input must wait for its readers."""
    writes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return torch.__version__ < "2.13" and any(node.meta["val"].device.type == "cpu" for node in writes)


def free_cuda_graphs() -> None:
    """Those of mode="reduce-overhead"."""
    if torch.cuda.is_initialized():
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def call_directly(operator: str) -> None:
    """Generated code calls its `direct_call`, since passing through the dispatcher would double its host time."""

    def generate(node: Any, write: Callable[[Any], None]) -> None:
        if not V.graph.fx_wrapper:
            node.python_kernel_name += "._direct"
        write(ExternKernelAllocLine(V.graph.wrapper_code, node))

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}.default"] = CustomCodegen(python=generate)


def prefer_channels_last(operator: OpOverload) -> None:
    """An image or weight that Inductor computes is written channels-last. One whose layout is settled is not copied."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        for item in args:
            if isinstance(item, ir.TensorBox) and isinstance(item.data, ir.StorageBox) and len(item.get_size()) == 4:
                item.realize()
                if isinstance(item.get_layout(), ir.FlexibleLayout):
                    ir.ExternKernel.require_channels_last(item)
        return lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)

    lowering.lowerings[operator] = lower


def interpreted(interpreter: type[Interpreter] = Interpreter) -> contextlib.AbstractContextManager[None]:
    """In this block graphs are run node by node, since generating code for a CPU needs a C++ compiler and minutes."""

    def finish(graph: GraphModule, inputs: Any, **options: Any) -> Any:
        return make_boxed_func(lambda *arguments: interpreter(graph).run(*arguments))

    return temporarily(compile_fx, "compile_fx_inner", finish)
