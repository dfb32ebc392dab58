"""`wl.optimize`, `wl.restore` and `wl.compare`: an existing model on warploom, in place."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from warploom.attributes import temporarily
from warploom.formats.schemes import SCHEMES
from warploom.patching import quantized
from warploom.patching.accuracy import Comparison, largest_error, padded_positions, run_apart, without_padding
from warploom.patching.patches import Decoding, Forward, Session
from warploom.patching.report import Report
from warploom.runtime.checks import choice
from warploom.runtime.versions import require
from warploom.torch_private.dynamo import OptimizedModule

_SESSION = "_warploom_session"


def optimize(model: nn.Module, *, quantize: str | None = None) -> Report:
    """Make the model's `forward` and `generate` compile with warploom's backend, each on its first call.

    A Transformers model also gets warploom's attention and experts. If it was loaded from a quantised checkpoint, its
    layers' values are repacked for warploom's kernels, for good. Optimising a model again returns the same report.

    model: any nn.Module that has not been through torch.compile or TorchScript. It is changed in place.
    quantize: a scheme of `wl.quantize`, which replaces the layers' weights, for good. "w4a16" puts the LM head in INT8,
        and "mxfp4" takes only experts. Without it no 16-bit weight is replaced or copied.
    """
    _check_model(model)
    session, earlier = _session(model), quantized.scheme_of(model)
    if quantize is not None:
        choice("quantize", quantize, SCHEMES)
        if (session and session.imported) or any(map(quantized.is_imported, model.modules())):
            raise ValueError(f"quantize is {quantize!r}, but the model's checkpoint is quantised: leave quantize out")
    if quantize and earlier not in (None, quantize):
        raise ValueError(f"quantize is {quantize!r}, but the model is already quantised to {earlier}: load it again")
    for name, module in () if session else model.named_modules():
        if _session(module):
            raise ValueError(f"model's part {name!r} is already optimised; call wl.restore on that part first")
    chosen, skipped = quantized.choose(model, quantize) if quantize else ({}, {})  # an interrupted call may leave some
    for path, (module, _) in chosen.items():
        quantized.check_values(path, module)
    session = session or _patch(model)
    if not chosen:
        return session.report
    for patch in session.patches:
        patch.forget()
    for module, scheme in chosen.values():
        quantized.convert(module, scheme)
    session.unquantized = skipped
    session.forecast()
    return session.report


def _import_layers(model: nn.Module, session: Session) -> None:
    for part in [module for module in model.modules() if vars(module).get("hf_quantizer")]:
        if any(map(quantized.is_imported, part.modules())):
            require("transformers")
            from warploom.patching.imported import take  # others need not wait for Transformers to load

            if note := take(part):
                session.notes.append(note)
            else:
                session.imported = True
    if quantized.scheme_of(model):
        session.unquantized = dict.fromkeys(quantized.unpacked_layers(model), "it was loaded in 16 bits")


def _patch(model: nn.Module) -> Session:
    session = Session(model)
    _import_layers(model, session)
    if any(hasattr(type(module), "set_attn_implementation") for module in model.modules()):
        require("transformers")
        from warploom.patching.selection import Selection  # others need not wait for Transformers to load

        session.selection = Selection(model)
        session.notes += session.selection.notes
    for module in _entry_points(model):
        vars(module)[_SESSION] = session
        forward = Forward(module, session)
        if hasattr(type(module), Decoding.method):
            Decoding(module, session)
        if session.selection and session.selection.copies and hasattr(type(module), "prepare_inputs_for_generation"):
            from warploom.patching.generation import patch_generation

            patch_generation(forward)
    return session


def restore(model: nn.Module) -> None:
    """Undo `optimize`, unless it has quantised the model. A model that is not optimised stays as it is."""
    _check_model(model)
    if scheme := quantized.scheme_of(model):
        raise ValueError(f"model was quantised to {scheme}, and its 16-bit weights are gone: load it again")
    if session := _session(model):
        session.active = False
        for patch in session.patches:
            vars(patch.module).pop(_SESSION, None)
            patch.remove()
        if session.selection:
            session.selection.undo()


def compare(model: nn.Module, /, *args: Any, **kwargs: Any) -> Comparison:
    """The error of an optimised model's `model(*args, **kwargs)` against fp32, beside stock PyTorch's.

    Padded positions do not count. The model runs three times in eval mode, or four with padding, and no other thread
    may call it meanwhile. The fp32 run needs memory for an fp32 copy of the weights.
    A quantised model's 16-bit weights are gone, so the other two runs have its dequantised ones.
    """
    _check_model(model)
    if not (session := _session(model)):
        raise ValueError("model is not optimised: call wl.optimize(model) first")

    def in_fp32(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with BaseTorchFunctionMode():  # under any mode, torch.nn's encoder computes its padded positions too
            return run_apart(model, args, kwargs, exact=True)

    def error() -> float:
        return largest_error(without_padding(run_apart(model, args, kwargs), padded), without_padding(exact, padded))

    stock_attention = session.selection.suspended() if session.selection else contextlib.nullcontext()
    with session.used(alone=True):
        with temporarily(session, "active", False), stock_attention, quantized.as_stock(model):
            exact = in_fp32(args, kwargs)
            padded = padded_positions(exact, in_fp32, model, args, kwargs)
            stock_error = error()
        return Comparison(error(), stock_error, quantized.scheme_of(model))


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is a TorchScript module, which torch.compile cannot trace; pass the original")
    if isinstance(model, OptimizedModule):
        raise TypeError('model came from torch.compile; pass the original, or compile it with backend="warploom"')


def _session(model: nn.Module) -> Session | None:
    return vars(model).get(_SESSION)


def _entry_points(model: nn.Module) -> list[nn.Module]:
    """The modules that are called from outside: `generate` goes straight past wrappers, and to the encoder."""
    found = [model]
    for module in model.modules():
        if hasattr(type(module), "prepare_inputs_for_generation") and hasattr(type(module), Decoding.method):
            found.append(module)
            if getattr(module.config, "is_encoder_decoder", False):
                found.append(module.get_encoder())  # type: ignore[operator]
    return list(dict.fromkeys(found))
