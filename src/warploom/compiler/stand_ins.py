"""Gives quantised layers the fusions of dense ones: the rewrite sees a dense weight that stands in for each."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

import warploom.ops.moe.dispatch  # noqa: F401  (defines the operator)
from warploom.compiler.fusion.convolution import rewrite_convolutions
from warploom.compiler.fusion.layer import LINEAR, read_product
from warploom.compiler.fusion.nodes import Builder, argument, aten, input_index, origin, same, value
from warploom.compiler.fusion.outcome import Outcome, fallback_reason
from warploom.compiler.fusion.rewrite import rewrite
from warploom.formats.stored import QUANTISED
from warploom.gemm.problem import Form

_NAMES = [item.name for item in LINEAR._schema.arguments]
_FORM = _NAMES.index("kind")
_OPTIONS = "norm_centre", "activation", "gated", "scale", "residual", "program", "constant_weight", "block_scales"
_Stored = dict[Node, tuple[Node, Node, Form]]  # for each stand-in, the values, the scales and their form


def _arguments(node: Node) -> dict[str, Any]:
    return dict(zip(_NAMES, node.args, strict=False)) | dict(node.kwargs)


def _is_bare(node: Node) -> bool:
    """Whether a quantised call does no more than F.linear, with the graph's own inputs for a weight."""
    given = _arguments(node)
    x, parts, biases = value(given["x"]), (*given["weights"], *given["sides"]), filter(None, given["biases"])
    if any(map(given.get, _OPTIONS)) or given["factor"] is not None or len(given["weights"]) != 1 or x.dim() != 2:
        return False
    if fallback_reason("linear", x) or any(same(size, 0) for size in (*x.shape, *value(node).shape)):
        return False
    return all(part.op == "placeholder" for part in parts) and all(value(n).dtype is x.dtype for n in (node, *biases))


def _form(node: Node) -> Form:
    given = _arguments(node)
    return Form(given["kind"], given["block_scales"], given["promote"])


def _stand_in(graph: Graph, calls: list[Node]) -> _Stored:
    """Products of one input may become one call, so they all have to be of one form."""
    forms: dict[Node, set[Form]] = defaultdict(set)
    for product in filter(None, map(read_product, graph.nodes)):
        forms[origin(product.x)].add(Form())
    for node in calls:
        forms[origin(argument(node, 0))].add(_form(node))
    stored: _Stored = {}
    for node in [node for node in calls if len(forms[origin(argument(node, 0))]) == 1 and _is_bare(node)]:
        given, build = _arguments(node), Builder(node)
        (data,), (scales,), biases = given["weights"], given["sides"], [*filter(None, given["biases"])]
        with graph.inserting_before(data):
            dense = graph.placeholder("stand_in")
        dense.meta = data.meta | {"val": value(node).new_empty(value(data).shape)}
        stored[dense], matrix = (data, scales, _form(node)), build.call(aten.permute.default, dense, [1, 0])
        target = aten.addmm.default if biases else aten.mm.default
        node.replace_all_uses_with(build.call(target, *biases, given["x"], matrix))
        graph.erase_node(node)
    return stored


def _put_back(node: Node, stored: _Stored) -> None:
    """A weight is a stand-in, or a slice of its rows."""
    build, weights, sides, shapes = Builder(node), [], [], []
    for weight in argument(node, 1):
        span = weight.args[1:] if weight.target is aten.slice.Tensor else ()
        if (dense := weight.args[0] if span else weight) not in stored:
            return
        *parts, form = stored[dense]
        data, scales = (build.call(aten.slice.Tensor, part, *span) if span else part for part in parts)
        weights.append(data)
        sides.append(scales)
        shapes += [build.size(data, 0), build.size(data, 1)]
    node.args = node.args[0], weights, *node.args[2:_FORM], *form, sides, shapes


def rewrite_all(module: GraphModule) -> list[Outcome]:
    """Both rewrites, and the outcomes too of the calls that were in the graph already."""
    graph = module.graph

    def calls(target: Any) -> list[Node]:
        return list(graph.find_nodes(op="call_function", target=target))

    quantized = [node for node in calls(LINEAR) if _arguments(node).get("kind") in QUANTISED]
    outcomes = [Outcome("linear", input_index(argument(node, 1)[0])) for node in quantized]
    outcomes += [Outcome("moe", input_index(argument(node, 1))) for node in calls(torch.ops.warploom.moe.default)]
    outcomes += rewrite_convolutions(graph)  # first, since it changes the strides that linear layers will meet
    stored = _stand_in(graph, quantized)
    outcomes += rewrite(module)
    if stored:
        for node in calls(LINEAR):
            _put_back(node, stored)
        graph.eliminate_dead_code()
        for dense in stored:
            graph.erase_node(dense)
        module.recompile()
    return outcomes
