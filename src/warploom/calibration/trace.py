"""From a model to a graph of its tensors that writes nothing in place, and holds for as many sizes as it can."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from warploom.calibration.arguments import ANY, SEVERAL, Arguments, Signature, Size
from warploom.calibration.batches import Batch
from warploom.compiler.fusion.nodes import argument, aten, fixed, hint, is_tensor, name_of, reads_storage, value
from warploom.runtime.checks import MAX_EXTENT
from warploom.torch_private.aten import ASSERT_METADATA, UNSAFE_VIEW
from warploom.torch_private.dispatcher import OpOverload, written_parameters
from warploom.torch_private.pytree import tensors_in, tree_map
from warploom.torch_private.shape_env import Questions

ROOT = "model"  # starts the name of every module and weight in the graph
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
# Results will be channels-last, which a view may refuse.
_RESHAPES = {
    aten.view.default: aten.reshape.default,
    UNSAFE_VIEW: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


class _WithoutDropout(TorchFunctionMode):
    """In eval mode it returns its very argument, but a trace has a copy, which writes in place would tell apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        idle = func in (F.dropout, F.dropout2d) and not kwargs["training"]
        return args[0] if idle else func(*args, **kwargs or {})


class _Flat(nn.Module):
    def __init__(
        self, model: nn.Module, signature: Signature, arguments: Arguments, paths: list[str], listen: Any
    ) -> None:
        super().__init__()
        self.add_module(ROOT, model)
        self.listen = listen
        self.rebuild = lambda tensors: signature.map(arguments, dict(zip(paths, tensors, strict=True)).get)

    def forward(self, tensors: list[Tensor]) -> Any:
        args, kwargs = self.rebuild(tensors)
        with self.listen(tensors), _WithoutDropout():
            return getattr(self, ROOT)(*args, **kwargs)


def placed(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like if tensor.is_floating_point() else like.device)


def module_of(node: Node) -> str:
    """The name in the model of the module that made a node, which is empty for the model itself."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix(ROOT).lstrip(".").partition("@")[0] if paths else ""


def copied(model: nn.Module, replacements: dict[int, Tensor]) -> nn.Module:
    """With other tensors in place of those that have these ids."""
    # Hooks such as weight_norm's leave computed tensors on a module, which deepcopy refuses.
    loose = {id(t): t.detach().clone() for m in model.modules() for t in vars(m).values() if isinstance(t, Tensor)}
    return copy.deepcopy(model, loose | replacements)


def trace(model: nn.Module, signature: Signature, batch: Batch, like: Tensor) -> GraphModule:
    """The graph, over its own copy of the weights. Completes the signature."""
    leaves = sorted(batch.leaves.items())  # so that the graph does not depend on the order of a batch's keys
    tensors = {path: placed(leaf, like) for path, leaf in leaves if isinstance(leaf, Tensor)}
    if batch.size == 1:  # torch.export takes that for a constant, which it need be only if the model asks
        twice = {path: torch.cat([t, t]) if t.shape[:1] == (1,) else t for path, t in tensors.items()}
        module = _export(model, signature, batch, twice)
        if all(signature.fits(path, tensor) for path, tensor in tensors.items()):
            return module
    return _export(model, signature, batch, tensors)


def _export(model: nn.Module, signature: Signature, batch: Batch, tensors: dict[str, Tensor]) -> GraphModule:
    questions = Questions()
    free = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in tensors.values()]
    try:
        flat = _Flat(copied(model, {}), signature, batch.arguments, list(tensors), questions.about)
        program = torch.export.export(flat, (list(tensors.values()),), dynamic_shapes=(free,), strict=False)
        signature.sizes = dict(zip(tensors, _sizes(program, questions), strict=True))
        if not _undo_writes(program.graph):
            program = program.run_decompositions({})
        module = program.module(check_guards=False)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise ValueError(
            f"torch.export cannot trace {type(model).__name__} on batch {batch.number}: {cause}"
        ) from error
    signature.constants = {path: leaf for path, leaf in batch.leaves.items() if path not in tensors}
    signature.integers = {path: t.dtype for path, t in tensors.items() if not t.is_floating_point()}
    signature.results = program.call_spec.out_spec
    return _plain(module)


def check_mixed_dtypes(module: GraphModule) -> None:
    """A trace accepts mixtures of float dtypes that an operation then refuses, so run each such one on zeros."""

    def zeros(item: Any) -> Any:
        if isinstance(item, Tensor):
            return torch.zeros([hint(size) for size in item.shape], dtype=item.dtype, device=item.device)
        return item.node.hint if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool) else item

    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(body := getattr(module, node.target, None), GraphModule):
            if not any(user.target is _AUTOCAST and user.args[2] for user in node.users):  # enabled, so it casts
                check_mixed_dtypes(body)
        elif isinstance(node.target, OpOverload):
            operands = [value(each) for each in node.all_input_nodes if is_tensor(each)]
            if len(dtypes := {str(tensor.dtype) for tensor in operands if tensor.is_floating_point()}) > 1:
                args, kwargs = map_arg((node.args, node.kwargs), lambda each: tree_map(zeros, value(each)))
                try:
                    node.target(*args, **kwargs)
                except RuntimeError as error:
                    place = f"{name_of(node)} in {module_of(node) or 'forward'}"
                    raise ValueError(f"{place} would be given {' and '.join(sorted(dtypes))}") from error


def _sizes(program: ExportedProgram, questions: Questions) -> list[list[Size]]:
    names = program.graph_signature.user_inputs
    shapes = [value(node).shape for node in program.graph.find_nodes(op="placeholder") if node.name in names]

    def allowed(size: Any) -> Size:
        if fixed(size) is not None or questions.depend_on(size, 2, MAX_EXTENT):
            return hint(size)
        return SEVERAL if questions.depend_on(size, 1, MAX_EXTENT) else ANY

    return [[allowed(size) for size in shape] for shape in shapes]


def _undo_writes(graph: Graph) -> bool:
    """Turn the likes of `relu_` and `+=` into their plain forms, if all can be. That halves the time of a trace."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[StorageWeakRef, list[Node]] = {}
    for node in order:
        for tensor in tensors_in(value(node)):
            sharing.setdefault(StorageWeakRef(tensor.untyped_storage()), []).append(node)
    plain = {}
    for node in order:
        if isinstance(node.target, OpOverload) and written_parameters(node.target):
            name, written = name_of(node) or "", argument(node, 0)
            if name not in ("relu_", "silu_", "hardtanh_", "hardswish_", "leaky_relu_", "add_", "mul_"):
                return False
            earlier = [n for n in sharing[StorageWeakRef(value(node).untyped_storage())] if order[n] < order[node]]
            if earlier[0].op == "placeholder" or any(order[user] > order[node] for n in earlier for user in n.users):
                return False
            if any(value(item).dtype is not value(written).dtype for item in filter(is_tensor, node.all_input_nodes)):
                return False
            plain[node] = getattr(getattr(aten, name[:-1]), node.target.__name__.partition(".")[2])
    for node, target in plain.items():
        node.target = target
    return True


def _plain(module: GraphModule) -> GraphModule:
    """With flat arguments and results, and nothing that is unused or depends on strides."""
    graph = Graph()  # a new one keeps no module, and so no weights, alive
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if reads_storage(node):
            raise ValueError(f"the model calls {name_of(node)}, whose result would change with the layout in memory")
        node.target = _RESHAPES.get(node.target, node.target)
    plain = GraphModule(module, graph).requires_grad_(False)
    for each in plain.modules():  # with the bodies of torch.autocast and the like
        if isinstance(each, GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=ASSERT_METADATA):
                each.graph.erase_node(node)
            each.recompile()
    plain.graph.eliminate_dead_code()
    return plain
