"""The pass over an ATen graph: plan every call on the graph as it is, then swap them all in."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from warploom.compiler.fusion import nodes
from warploom.compiler.fusion.convolution import rewrite_convolutions
from warploom.compiler.fusion.epilogue import fuse_linear
from warploom.compiler.fusion.layer import LINEAR, Gemm, Layer, emit, emit_norm, packed_weights, read_gemm
from warploom.compiler.fusion.matcher import Matcher, is_pointwise
from warploom.compiler.fusion.nodes import RESHAPES, fixed, input_index, is_alias, origin, readers, same, value
from warploom.compiler.fusion.norms import FoundNorm, find_norms
from warploom.compiler.fusion.outcome import Outcome, fallback_reason
from warploom.formats.packed import parts_of
from warploom.ops.linear.api import MAX_BLOCKS, LinearCall
from warploom.ops.moe.api import MoeCall
from warploom.torch_private.inductor import stable_topological_sort
from warploom.torch_private.tensors import shares_storage

_ALIGNED_COLUMNS = 8  # keeps every slice and its rows on 16 bytes, as attention kernels and TMA need


def rewrite(module: GraphModule) -> list[Outcome]:
    """Replace the graph's convolutions and linear layers, and say what became of each layer and norm."""
    graph = module.graph
    outcomes = [*_already_ours(graph)]
    outcomes += rewrite_convolutions(graph)  # first, since it changes the strides that linear layers will meet
    graph.eliminate_dead_code()
    plan = _Plan(list(graph.nodes))
    plan.find_layers()
    calls = _group_siblings(plan.layers)
    fused = plan.place_norms(list(find_norms(graph)), calls)
    for call in calls:
        norm = fused.get(call[0])
        plan.replacements |= emit(call, norm)
        plan.describe(call, norm)
    for old, new in plan.replacements.items():
        old.replace_all_uses_with(new)
    if plan.replacements:
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
        graph.lint()
    module.recompile()
    return outcomes + plan.outcomes


def _already_ours(graph: Graph) -> Iterator[Outcome]:
    """Quantised layers and experts, which run on warploom whether or not anything joins them."""
    for node in graph.nodes:
        if node.target is MoeCall.overload:
            gate_up: Any = parts_of(MoeCall.from_node(node).gate_up)
            yield Outcome("moe", input_index(gate_up[0]))
        elif weights := packed_weights(node):
            yield Outcome("linear", input_index(weights[0].parts[0]))


class _Plan:
    def __init__(self, graph: list[Node]) -> None:
        self.order = {node: index for index, node in enumerate(graph)}
        self.taken: set[Node] = set()
        self.layers: list[Layer] = []
        self.replacements: dict[Node, Node] = {}
        self.outcomes: list[Outcome] = []

    def find_layers(self) -> None:
        gemms: dict[Node, Gemm] = {}
        families: dict[Any, list[Gemm]] = {}
        for gemm in filter(None, map(read_gemm, self.order)):
            if reason := fallback_reason("linear", value(gemm.x)):
                if gemm.node.target is not LINEAR:
                    self.outcomes.append(Outcome("linear", input_index(gemm.parts[0]), reason=reason))
            else:
                gemms[gemm.node] = gemm
                families.setdefault(gemm.family, []).append(gemm)
        # Backwards, so that where two GEMMs meet, as in LoRA, the later takes the earlier as its operand.
        for node in reversed(self.order):
            layer = None
            if node in gemms and node not in self.taken:
                layer = self._from_gemm(gemms[node], families[gemms[node].family])
            elif node.target is LINEAR and node not in gemms and LinearCall.from_node(node).program is None:
                layer = None if value(node).dtype is torch.float64 else self._match([node], [])
            if layer:
                self.layers.append(layer)
        self.layers.reverse()

    def _from_gemm(self, gemm: Gemm, family: list[Gemm]) -> Layer | None:
        for other in family:
            alike = nodes.same_shape(value(other.node).shape, value(gemm.node).shape)
            free = other is not gemm and other.node not in self.taken
            if alike and free and (gate := self._match([other.node, gemm.node], [other, gemm])):
                return gate
        return self._match([gemm.node], [gemm])

    def _match(self, roots: list[Node], gemms: list[Gemm]) -> Layer | None:
        return Matcher(roots, gemms, self.order, self.taken).longest(fuse_linear)

    def place_norms(self, norms: list[FoundNorm], calls: list[list[Layer]]) -> dict[Layer, FoundNorm]:
        """The norms that join a call, under its first layer. The others get a kernel of their own, or stay."""
        call_of = {block.gemm.node: call for call in calls for layer in call for block in layer.blocks}
        results = {layer.end for layer in self.layers}
        fused = {}
        for norm in norms:
            outcome = Outcome("norm", input_index(norm.weight), reason=_norm_fallback_reason(norm))
            call = call_of.get(next(readers(norm.end), norm.end))
            if outcome.reason:
                pass
            elif call and _only_feeds(norm.end, call):
                fused[call[0]] = norm
                outcome = outcome._replace(fusions=("inside the next linear layer",))
            elif origin(norm.x) in results and self._can_stand_alone(norm.end):  # ours has PDL, and Inductor's has not
                self.replacements[norm.end] = emit_norm(norm)
            else:
                outcome = outcome._replace(reason="Inductor runs it: no single linear layer can take it in")
            self.outcomes.append(outcome)
        return fused

    def _can_stand_alone(self, end: Node) -> bool:
        """Not if Inductor could have fused it with element-wise work that follows."""
        views = nodes.reachable(end, lambda view: filter(is_alias, view.users))
        if any(is_pointwise(user) and user not in self.taken for view in views for user in view.users):
            return False
        return end not in self.taken and nodes.is_contiguous(value(end))

    def describe(self, call: list[Layer], norm: FoundNorm | None) -> None:
        for layer in call:
            for gemm, bias, _ in layer.blocks:
                labels = [norm.label] if norm else []
                labels += ["bias"] * (bias is not None) + layer.epilogue_labels() + ["siblings"] * (len(call) > 1)
                self.outcomes.append(Outcome("linear", input_index(gemm.parts[0]), tuple(labels)))


def _norm_fallback_reason(norm: FoundNorm) -> str | None:
    x, result = value(norm.x), value(norm.end)
    if reason := fallback_reason("norm", x):
        return reason
    if result.dtype is not x.dtype:
        return f"it turns {x.dtype} into {result.dtype}"
    if not (same(x.stride(-1), 1) and nodes.has_one_row_stride(x)):
        return "the rows of its input are not contiguous and evenly spaced"
    return None


def _only_feeds(node: Node, call: list[Layer]) -> bool:
    """Whether a node is the call's x, as a matrix, and is read by nothing else."""
    gemms = [block.gemm for layer in call for block in layer.blocks]
    others = [item for gemm in gemms for item in gemm.node.all_input_nodes if item is not gemm.x]
    return (
        {gemm.node for gemm in gemms}.issuperset(readers(node))
        and all(origin(gemm.x) is origin(node) and value(gemm.x).dim() == 2 for gemm in gemms)
        and all(origin(item) is not origin(node) for item in others)
    )


def _group_siblings(layers: list[Layer]) -> list[list[Layer]]:
    """Every layer, in lists that are one call each. Projections of one input, such as q, k and v, share a call."""
    calls: list[list[Layer]] = []
    open_calls: dict[Any, list[Layer]] = {}
    for layer in layers:
        key = _merge_key(layer)
        call = open_calls.get(key, [])
        biases = {value(item.blocks[0].bias).dtype for item in (*call, layer) if key and item.blocks[0].bias}
        if key and 0 < len(call) < MAX_BLOCKS and len(biases) <= 1:
            call.append(layer)
        else:
            calls.append([layer])
            if key:
                open_calls[key] = calls[-1]
    return calls


def _merge_key(layer: Layer) -> Any:
    """What a layer must share with those that it joins, or None if it must stay alone."""
    if len(layer.blocks) != 1 or layer.epilogue_labels():
        return None
    gemm, bias, _ = layer.blocks[0]
    width, result = fixed(gemm.width), value(layer.end)
    if width is None or width % _ALIGNED_COLUMNS:
        return None
    # A computed weight or bias might depend on a sibling's result, and merging the two would make a cycle.
    if not all(map(nodes.stored_in, filter(None, (*gemm.parts, bias)))):
        return None
    if not _survives(layer.end, result.new_empty(*result.shape[:-1], 2 * width)[..., :width]):
        return None
    leading = str(value(gemm.x).shape[:-1])
    return gemm.family, leading, result.dtype, same(value(gemm.parts[0]).stride(0), 1)


def _survives(node: Node, sliced: Any) -> bool:
    """Whether a node's users could take a slice of a wider matrix in its place, with no copy and no visible change."""
    for user in node.users:
        if nodes.reads_storage(user):
            return False
        if is_alias(user):
            args, kwargs = map_arg((user.args, user.kwargs), lambda item: sliced if item is node else value(item))
            target: Any = torch.reshape if user.target in RESHAPES else user.target
            view = target(*args, **kwargs)
            if (user.target in RESHAPES and not shares_storage(view, sliced)) or not _survives(user, view):
                return False
        elif getattr(user.target, "namespace", None) not in ("aten", "prims", "warploom"):
            return False  # the graph's output, or another library's operator, which would be given a copy
    return True
