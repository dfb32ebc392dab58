"""Keeps what has been worked out from a mask, for exactly as long as nothing can have written to it.

A version counter would miss `.data`, NumPy and other libraries' kernels. So a real mask's storage is marked as
copy-on-write, which PyTorch undoes before it hands anyone a writable pointer. While Dynamo traces, its graph shows
every use of the mask.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import VariableTracker
from torch.compiler import is_dynamo_compiling
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from warploom.torch_private.cuda import capturing
from warploom.torch_private.tensors import is_fake, shares_storage

Known = tuple[Tensor, bool]  # each query's range of keys, and whether the mask is certain to be no more than that
_PROPERTY = "_warploom_known"
_is_copy_on_write = vars(torch._C)["_is_cow_tensor"]


class _Record(NamedTuple):
    known: Known
    view: Tensor  # the storage, shape and strides that the mask had
    captured: bool  # a CUDA graph may rely only on what it works out again at each replay


_records = WeakIdKeyDictionary()


def is_real(mask: Tensor) -> bool:
    """Tracers other than Dynamo have no guards, and would keep this mask's record for every later one."""
    return not (mask.is_meta or is_dynamo_compiling() or is_fake(mask) or torch.jit.is_tracing())


def remember(mask: Tensor, known: Known) -> None:
    """Outside Dynamo the mask must be new, since a pointer that was taken earlier could still be written through."""
    if is_dynamo_compiling():
        comptime(_remember_in_trace)
    else:
        torch._lazy_clone(mask)  # the clone is dropped at once, so a write will have nothing to copy
        _records[mask] = _Record(known, mask.data, capturing(mask))


def recall(mask: Tensor) -> Known | None:
    if not is_dynamo_compiling():
        return _unwritten(mask) if is_real(mask) else None
    known = None
    comptime(_recall_in_trace)
    return known


def _unwritten(mask: Tensor) -> Known | None:
    record = _records.get(mask)
    if record is None or record.captured != capturing(mask):
        return None
    return record.known if _is_copy_on_write(mask) and mask.is_set_to(record.view) else None


def _uses(mask: Node) -> set[Node]:
    """The operations so far on anything that shares the mask's memory."""
    fake = mask.meta["example_value"]

    def shares(value: Any) -> bool:
        return isinstance(value, Tensor) and shares_storage(value, fake)

    aliases = [node for node in mask.graph.nodes if shares(node.meta.get("example_value"))]
    return {user for node in aliases for user in node.users if user.target != "size"}


def _trace_state(context: ComptimeContext) -> tuple[Any, Node, dict[Node, Any]]:
    """The caller's frame, the node of its `mask`, and the records, which end with the trace."""
    frame: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    return frame, frame.symbolic_locals["mask"].as_proxy().node, vars(frame.output).setdefault("warploom_masks", {})


def _remember_in_trace(context: ComptimeContext) -> None:
    frame, mask, records = _trace_state(context)
    if mask.graph is context.graph():  # the body of a higher-order operator is a graph of its own
        records[mask] = frame.symbolic_locals["known"], _uses(mask)


def _recall_in_trace(context: ComptimeContext) -> None:
    """Sets the caller's `known`. An input's record is read through a property, which the graph's guards read again."""
    frame, mask, records = _trace_state(context)
    known, uses = records.get(mask, (None, set()))
    if mask.graph is not context.graph() or _uses(mask) != uses:
        return
    if known is None and (given := mask.meta.get("grapharg")) and not frame.output.export:
        known = VariableTracker.build(frame, _unwritten(given.example), AttrSource(given.source, _PROPERTY))
    if known is not None:
        frame.symbolic_locals["known"] = known


# Compiled code reads it too, as it gathers a graph's arguments, and Dynamo would take that call for one to compile.
setattr(Tensor, _PROPERTY, property(torch.compiler.disable(_unwritten)))
