"""Finding the kernels and the calls that a model needs, from its configuration and a quantised one's file headers.

Unwritten weights take no room, and may hold anything, NaN included. So nothing here reads or writes one.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Interpreter

import warploom as wl
import warploom.compiler.masks  # which defines operators
from warploom.bench import Refusal, one_line, progress
from warploom.bench.models import CAUSAL, IMAGE, Checkpoint, base_class, has_convolutions, lay_out
from warploom.bench.quantized import check_scheme, load
from warploom.formats.api import unwrap
from warploom.formats.packed import PackedWeight
from warploom.models.weights import meta_twin
from warploom.ops.linear.api import LinearCall
from warploom.ops.linear.plan import record_calls
from warploom.patching import quantized
from warploom.runtime.compiler import Kernel
from warploom.runtime.plan import dry_run, dry_runs
from warploom.runtime.target import Target
from warploom.torch_private.dispatcher import TorchDispatchMode
from warploom.torch_private.dynamo import BackendCompilerFailed, TorchRuntimeError
from warploom.torch_private.inductor import interpreted
from warploom.torch_private.pytree import tree_map_only

# An axis of size 1 drops out of a graph and of a tensor's layout, so each is tried both ways.
BATCHES, LENGTHS = (1, 3), (1, 7)


def _plan_only(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One of warploom's operators only plans its call, and returns zeros. Any other runs."""
    if getattr(operator, "namespace", None) != "warploom":
        return operator(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, meta_twin, (args, kwargs))
    return tree_map_only(Tensor, partial(torch.zeros_like, device="cpu"), operator(*args, **kwargs))


class _PlanOnlyInterpreter(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _plan_only(target, *args, **kwargs)


class _PlanOnlyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _plan_only(func, *args, **(kwargs or {}))


def _empty_like(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")


def _blank(weight: Tensor, scheme: str) -> PackedWeight:
    """Laid out as `wl.quantize` would."""
    return tree_map_only(Tensor, _empty_like, unwrap(wl.quantize(meta_twin(weight), scheme)))


def _optimize(model: nn.Module, scheme: str | None) -> None:
    """The layers that are quantised are those that `wl.optimize` would choose in the loaded model."""
    wl.optimize(model)
    if scheme:
        for module, own in quantized.choose(model, scheme)[0].values():
            quantized.convert(module, own, _blank)


def _in_both_layouts(model: Any, inputs: dict[str, Tensor]) -> None:
    """Contiguous weights need packing kernels. Some models do not run channels-last, and so need no kernel for it."""
    model(**lay_out(model, inputs, torch.contiguous_format))
    with contextlib.suppress(TorchRuntimeError):
        model(**lay_out(model, inputs, torch.channels_last))


def _runs(
    checkpoint: Checkpoint, model: Any, batches: Sequence[int], lengths: Sequence[int]
) -> dict[str, Callable[[], Any]]:
    runs: dict[str, Callable[[], Any]] = {}
    for batch in batches:
        for length in lengths:
            label, inputs = f"batch {batch}, length {length}", checkpoint.inputs(batch, length, "cpu")
            runs[label] = partial(model, **inputs)
            if checkpoint.kind == IMAGE and has_convolutions(model):
                runs[label] = partial(_in_both_layouts, model, inputs)
    if checkpoint.kind != IMAGE and dry_runs[-1].every_size:  # padding takes other attention kernels
        inputs = checkpoint.inputs(max(batches), max(lengths), "cpu")
        runs["padded"] = partial(model, **inputs, attention_mask=torch.ones_like(inputs["input_ids"]).tril(1))
    if checkpoint.kind == CAUSAL and model.can_generate():
        for batch in batches:  # it keeps only the last token's logits, which is another layout
            prompts = checkpoint.inputs(batch, max(lengths), "cpu")["input_ids"]
            tokens = 1 if max(lengths) == checkpoint.positions else 2
            options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
            runs[f"generate, batch {batch}"] = partial(
                model.generate, prompts, attention_mask=torch.ones_like(prompts), **options
            )
    return runs


def _perform(checkpoint: Checkpoint, title: str, runs: dict[str, Callable[[], Any]]) -> None:
    for label, run in runs.items():
        progress(f"Tracing {title}: {label} ...")
        try:
            run()
        except BackendCompilerFailed:
            raise
        except Exception as error:  # a model can fail in any way on inputs that it was not made for
            raise checkpoint.cannot_run(error) from error


def _unwritten(checkpoint: Checkpoint, model_class: Any) -> Any:
    if not checkpoint.quant_method:
        return checkpoint.unwritten(model_class)
    model, packed = load(checkpoint, "meta")
    expands = checkpoint.quant_method == "compressed-tensors"  # whose experts Transformers loads in 16 bits
    for module, weights in packed.items():
        if not (expands and quantized.is_experts(module)):
            quantized.install(module, tree_map_only(Tensor, _empty_like, weights))
    return model if model_class is checkpoint.model_class else model.base_model


@torch.no_grad()
def _trace(checkpoint: Checkpoint, batches: Sequence[int], lengths: Sequence[int], quantize: str | None = None) -> None:
    # Without its head a model ends in other fusions, and that is how AutoModel loads it.
    classes = dict.fromkeys(filter(None, (checkpoint.model_class, base_class(checkpoint.config))))
    with interpreted(_PlanOnlyInterpreter):
        for model_class in classes:
            model = _unwritten(checkpoint, model_class)
            try:
                _optimize(model, quantize)
            except ValueError as error:
                if model_class is checkpoint.model_class:
                    raise Refusal(one_line(error)) from error
                continue  # only its head can be quantised
            runs = _runs(checkpoint, model, batches, lengths)
            _perform(checkpoint, model_class.__name__, runs)
            # Quantised layers launch kernels outside a graph too, as for the prompt of a long answer.
            if quantized.scheme_of(model):
                with torch.compiler.set_stance("force_eager"), _PlanOnlyMode():
                    _perform(checkpoint, f"{model_class.__name__}, uncompiled", runs)


def kernels_for(checkpoint: Checkpoint, target: Target, quantize: str | None = None) -> set[Kernel]:
    """For any batch and length, after `wl.optimize(model, quantize=quantize)`."""
    check_scheme(checkpoint, quantize)
    with dry_run(target) as kernels:
        _trace(checkpoint, BATCHES, (checkpoint.length(None),) if checkpoint.kind == IMAGE else LENGTHS, quantize)
    return kernels


def calls_of(
    checkpoint: Checkpoint, target: Target, batches: Sequence[int], lengths: Sequence[int]
) -> list[LinearCall]:
    """Its fused linear layers at these sizes, on meta tensors."""
    with dry_run(target, every_size=False), record_calls() as calls:
        _trace(checkpoint, batches, lengths)
    return calls
