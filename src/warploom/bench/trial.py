"""One model on eager PyTorch, Inductor and warploom: the measurement behind `warploom try`."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

import warploom as wl
from warploom.attributes import temporarily
from warploom.bench import Refusal, one_line, progress, quantized, refusing, timing
from warploom.bench.machine import why_no_kernels
from warploom.bench.models import IMAGE, Checkpoint, has_convolutions, lay_out
from warploom.patching.accuracy import largest_error, run_apart
from warploom.patching.quantized import install
from warploom.patching.report import Report
from warploom.torch_private.inductor import interpreted


@dataclass
class Trial:
    report: Report
    batch: int
    length: int
    errors: dict[str, float]  # by contender
    launches: int  # in one call
    fallbacks: int
    microseconds: dict[str, dict[str, float]] = field(default_factory=dict)  # by method, then contender
    notes: list[str] = field(default_factory=list)


def _mask_if_needed(**options: Any) -> Any:
    """Eager Transformers' own rule for unpadded inputs, which it gives up when it is compiled or captured."""
    may_skip = options.get("allow_is_causal_skip", True) or options.get("allow_is_bidirectional_skip", False)
    keys, window = options["kv_length"], options.get("local_size")
    whole = options.get("q_length") == keys and (window is None or keys < window)
    return None if may_skip and whole and options.get("attention_mask") is None else sdpa_mask(**options)


@contextlib.contextmanager
def _no_idle_masks() -> Iterator[None]:
    """A mask that hides nothing can triple attention's time, and would handicap some contenders and not others."""
    before = AttentionMaskInterface()["sdpa"]
    AttentionMaskInterface.register("sdpa", _mask_if_needed)
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", before)


def _time(contenders: dict[str, timing.Function], trial: Trial) -> None:
    progress("Timing on the wall clock ...")
    trial.microseconds["wall"] = timing.medians(
        {name: timing.wall_clock(call, [()]) for name, call in contenders.items()}
    )
    # Last, because a failed capture can leave PyTorch's CUDA state unfit for more work.
    progress("Timing under CUDA graph replay ...")
    clocks = {}
    for name, call in contenders.items():
        try:
            clocks[name] = timing.graph_clock(call, [()])
        except RuntimeError as error:
            cause = one_line(error.__context__ or error)
            trial.notes.append(f"Nothing was timed under a CUDA graph, because {name} cannot be captured: {cause}")
            return
    trial.microseconds["graph"] = timing.medians(clocks)


def _try_channels_last(model: Any, inputs: dict[str, torch.Tensor]) -> bool:
    """cuDNN and warploom are both fastest so. A model that takes a `view` of its images may not run that way."""
    try:
        changed = lay_out(model, inputs, torch.channels_last)
        model(**changed)
    except RuntimeError:
        lay_out(model, inputs, torch.contiguous_format)
        return False
    inputs.update(changed)
    return True


@torch.no_grad()
def run_trial(checkpoint: Checkpoint, batch: int | None, length: int | None, quantize: str | None = None) -> Trial:
    quantized.check_scheme(checkpoint, quantize)
    reason = why_no_kernels()
    device = "cpu" if reason else "cuda"
    batch, length = batch or (1 if reason else 32 if checkpoint.kind == IMAGE else 8), checkpoint.length(length)
    model, packed = quantized.load(checkpoint, device) if checkpoint.quant_method else (checkpoint.load(), {})
    inputs = checkpoint.inputs(batch, length, device)
    try:
        exact = run_apart(model.to(device), (), inputs, exact=True)
    except torch.OutOfMemoryError as error:
        raise Refusal(f"the GPU has no room for {checkpoint.name} and an fp32 copy at batch {batch}") from error
    except Exception as error:  # a model can fail in any way on inputs that it was not made for
        raise checkpoint.cannot_run(error) from error

    channels_last = checkpoint.kind == IMAGE and has_convolutions(model) and _try_channels_last(model, inputs)

    # All three share the weights, but optimize changes the attention and the layers of the modules that it is given.
    stock = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}).forward
    for module, weights in packed.items():
        install(module, weights)
    with refusing(ValueError):
        report = wl.optimize(model, quantize=quantize)
    contenders: dict[str, timing.Function] = {"eager": partial(stock, **inputs)}
    if not reason:
        contenders["inductor"] = partial(torch.compile(stock, dynamic=False), **inputs)
    contenders["warploom"] = partial(model.forward, **inputs)

    # Users who care for speed let cuDNN time its algorithms.
    with _no_idle_masks(), interpreted() if reason else temporarily(torch.backends.cudnn, "benchmark", True):
        errors = {}
        for name, call in contenders.items():
            progress(f"Running {name} ..." if name == "eager" else f"Compiling {name} ...")
            before = wl.stats()
            errors[name] = largest_error(call(), exact)
        after = wl.stats()
        trial = Trial(
            report, batch, length, errors, after.launches - before.launches, after.fallbacks - before.fallbacks
        )
        if checkpoint.quant_method:
            trial.notes.append(
                f"warploom ran the {checkpoint.quant_method} weights, and the others their dequantised values."
            )
        if channels_last:
            trial.notes.append("The images and the convolutions' weights are channels-last for every contender.")
        if reason:
            trial.notes.append(f"No Hopper GPU ({reason}), so warploom ran its PyTorch reference path on the CPU.")
            trial.notes.append("Nothing was timed, and no speed-up is claimed.")
        else:
            _time(contenders, trial)
    return trial
