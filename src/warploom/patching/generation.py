"""Serves the decode steps of a plain `generate` from a CUDA graph, wherever its caller could not tell.

`generate` keeps its loop and its dynamic KV cache, which the prefill fills. The later tokens go to a static cache, and
are handed back when something is about to read the dynamic one.
"""

import inspect
import threading
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from warploom.cudagraphs.state import Modules
from warploom.integrations.transformers import NAME
from warploom.patching import replay
from warploom.patching.patches import CACHE_NAMES, Forward, Patch, cache_in
from warploom.patching.replay import StaticDecoder
from warploom.runtime.integers import round_up
from warploom.runtime.launch import detours
from warploom.runtime.target import free_bytes
from warploom.torch_private.dynamo import TRACING_ERRORS
from warploom.torch_private.modules import GLOBAL_HOOK_TABLES, hooks
from warploom.torch_private.subclasses import inner_tensors

BUCKET = 512  # a static cache's capacity is a multiple of this many tokens
KEPT_FRACTION = 1 / 16  # of the GPU's memory: a larger static cache is freed when `generate` returns
# A prompt whose answer may be this long runs uncompiled, as in Transformers: it is a small part of the call's time,
# and would compile anew for each call signature.
LONG_ANSWER = 16
_LOOP = "generate", "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_INPUTS = {"input_ids", "position_ids", "attention_mask", *CACHE_NAMES}
_OPTIONS = {"use_cache", "logits_to_keep", "return_dict"}
_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"
_OF_A_METHOD = "__name__", "__qualname__", "__doc__", "__self__", "__func__"
_REPEATABLE = "torch.", "transformers."
_OLDEST = Version("5.17")


def patch_generation(forward: Forward) -> None:
    model, cls = forward.module, type(forward.module)
    if hasattr(cls, ContinuousBatching.method):
        ContinuousBatching(model, forward.session)
    usual = all(getattr(cls, name, None) is getattr(GenerationMixin, name) for name in _LOOP)
    if usual and _has_plain_masks(model) and Version(transformers.__version__) >= _OLDEST:
        CacheChoice(model, forward.session).generation = Generate(forward)


def _has_plain_masks(model: Any) -> bool:
    """Causal or sliding, as a step builds them."""
    config = model.config
    special = config.is_encoder_decoder or config.sub_configs or getattr(config, "attention_chunk_size", None)
    return not special and getattr(config, "is_causal", True) and not hasattr(model, "create_masks_for_generate")


def _runs_own_python(module: nn.Module, model: nn.Module) -> bool:
    """Whether calling a module may do something that a graph would not repeat."""
    homes = type(module).__module__, *(str(getattr(hook, "__module__", "")) for hook in hooks(module))
    patched = module is not model and "forward" in vars(module)
    return patched or module.training or not all(home.startswith(_REPEATABLE) for home in homes)


class _Run:
    """One call of `generate`."""

    def __init__(self, generation: "Generate") -> None:
        self.generation = generation
        self.thread = threading.get_ident()
        self.cache: Any = None  # the dynamic cache, for as long as its steps may be served
        self.longest, self.returns_cache = 0, False
        self.decoder: StaticDecoder | None = None  # while it holds this run's tokens
        self.checked = False  # whether Dynamo's guards have vouched for the decoder's graph
        self.held: list[Tensor] = []  # what the graph reads, which another thread might drop
        self.calls_back = False  # whether the caller's code runs between steps, where it could change the model
        self.snapshot: Modules | None = None

    def prefill(self, kwargs: dict[str, Any]) -> Any:
        """The prompt's output, or None if it is worth compiling. Either way it loses a mask that hides nothing."""
        tokens, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
        if mask is not None and mask.all():
            del kwargs["attention_mask"]
        if tokens is not None and self.longest + 1 - tokens.shape[1] >= LONG_ANSWER:
            return self.generation.forward.original()(**kwargs)
        return None

    def decode(self, name: str, kwargs: dict[str, Any]) -> Any:
        """A step's output, or None if the model must run as usual."""
        decoder = self.decoder
        if decoder is None or decoder.end == decoder.capacity:
            self.leave()
            if (decoder := self._enter(kwargs)) is None:
                return None
        decoder.tokens.copy_(kwargs["input_ids"])
        decoder.positions.copy_(kwargs["position_ids"])
        decoder.length.fill_(decoder.end)
        logits = self._replay(decoder)
        if logits is None and (not self.calls_back or self.generation.is_stock()):
            logits = self._check(decoder, name, kwargs)
        if logits is None:
            self.leave()
            self.cache = None
            return None
        decoder.end += 1
        return CausalLMOutputWithPast(logits=logits)

    def _replay(self, decoder: StaticDecoder) -> Tensor | None:
        """The GPU works while the host looks for changes. If it finds one, running the step again does no harm."""
        if not (self.checked and decoder.replay):
            return None
        logits = decoder.replay()
        self.checked = self.snapshot is None or self.snapshot.holds()
        return logits if self.checked else None

    def _enter(self, kwargs: dict[str, Any]) -> StaticDecoder | None:
        cache, mask, generation = self.cache, kwargs.get("attention_mask"), self.generation
        self.cache, length = None, cache.get_seq_length()
        usual = kwargs.keys() <= _INPUTS | _OPTIONS and not isinstance(kwargs.get("logits_to_keep"), Tensor)
        one_token = all(getattr(kwargs.get(name), "shape", ())[1:] == (1,) for name in ("input_ids", "position_ids"))
        if not (usual and one_token) or not all(layer.is_initialized for layer in cache.layers):
            return None
        if mask is not None and (mask.shape[1:] != (length + 1,) or (mask[:, :-1].bool() > mask[:, 1:].bool()).any()):
            return None
        wanted = max(length + 1, min(self.longest, length + max(BUCKET, length // 2)))
        decoder = generation.decoder
        if decoder is None or decoder.capacity < wanted or decoder.signature != replay.signature_of(cache):
            decoder = generation.decoder = None
            capacity = round_up(wanted, BUCKET)
            token_bytes = sum(t[:, :, :1].nbytes for layer in cache.layers for t in (layer.keys, layer.values))
            device = cache.layers[0].keys.device
            if 2 * capacity * token_bytes > free_bytes(device):  # the dynamic cache may grow as large
                return None
            decoder = generation.decoder = StaticDecoder(cache, capacity)
        decoder.load(cache, mask)
        self.cache, self.decoder, self.checked = cache, decoder, False
        return decoder

    def _check(self, decoder: StaticDecoder, name: str, kwargs: dict[str, Any]) -> Tensor | None:
        """Run a step through Dynamo, whose guards notice any change to the model, and record what it called."""
        forward, compiled = self.generation.forward, self.generation.compiler(fullgraph=True)
        model, options = forward.module, {key: kwargs[key] for key in sorted(_OPTIONS & kwargs.keys())}
        calls = compiled.calls = []
        try:
            logits = compiled(replay.step, False, model, forward.original(), decoder, name, options)
        except TRACING_ERRORS as error:
            self.generation.declined, cause = True, str(error).strip().partition("\n")[0]
            forward.session.report._note(f"generate uses no CUDA graph, since its step is not one graph: {cause}")
            return None
        finally:
            compiled.calls = None
        for graph, args, outputs in calls:  # one, unless Dynamo is switched off
            tensors = [part.detach() for item in args if isinstance(item, Tensor) for part in inner_tensors(item)]
            if not compiled.synchronises and all(item.device == logits.device for item in tensors):
                decoder.record(graph, args, [item is logits for item in outputs].index(True))
                self.checked, self.held = True, tensors
                if self.calls_back:
                    self.snapshot = Modules([model], logits.device, whole=[model.config, *model.modules()])
        return logits

    def leave(self) -> None:
        if self.decoder:
            self.decoder.unload(self.cache)
            self.decoder, self.held = None, []


class Generate(Patch):
    """One call at a time may use the static decoder. Any other runs as usual."""

    method = "generate"
    declined = False
    decoder: StaticDecoder | None = None
    runs: dict[str, _Run]

    def __init__(self, forward: Forward) -> None:
        bound = getattr(forward.module, self.method)
        super().__init__(forward.module, forward.session)
        vars(self).update({name: getattr(bound, name) for name in _OF_A_METHOD if hasattr(bound, name)})
        self.runs, self.forward, forward.shortcut = {}, forward, self.serve

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "decoder": None, "runs": {}}

    def forget(self) -> None:
        super().forget()
        self.decoder = None

    def current(self) -> _Run | None:
        run = self.runs.get("owner")
        return run if run and run.thread == threading.get_ident() else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run, generate = _Run(self), self.original()
        if self.session.selection:
            self.session.selection.follow()
        with replay.generating():
            given = inspect.signature(generate).bind(*args, **kwargs).arguments
            own_loop, run.calls_back = given.get("custom_generate"), any(given.get(n) is not None for n in _CALLBACKS)
            if own_loop or self.covered or not self.session.active or self.runs.setdefault("owner", run) is not run:
                return generate(*args, **kwargs)
            try:
                result = generate(*args, **kwargs)
                if run.returns_cache:
                    run.leave()
                return result
            finally:
                self._trim()
                del self.runs["owner"]

    def is_stock(self) -> bool:
        """Whether a graph would repeat all that the model does."""
        model: Any = self.module
        devices = {parameter.device for parameter in model.parameters()}
        if self.declined or len(devices) != 1 or detours or torch.is_autocast_enabled(model.device.type):
            return False
        forward = vars(model).get("forward")
        if not isinstance(forward, Forward) or forward.covered or any(name in vars(model) for name in _LOOP[1:]):
            return False
        if any(GLOBAL_HOOK_TABLES) or not str(model.config._attn_implementation).startswith(NAME):
            return False
        return model._can_compile_fullgraph and not any(_runs_own_python(m, model) for m in model.modules())

    def _trim(self) -> None:
        if self.decoder and self.decoder.tokens.is_cuda:
            total = torch.cuda.get_device_properties(self.decoder.tokens.device).total_memory
            if self.decoder.nbytes > KEPT_FRACTION * total:
                self.decoder = None

    def serve(self, kwargs: dict[str, Any]) -> Any:
        """Takes a call of the model from `generate`, or returns None to have it compiled as usual."""
        run = self.current()
        if run is None or run.cache is None:
            return None
        name = next((name for name in CACHE_NAMES if kwargs.get(name) is run.cache), None)
        if name is None:
            return None
        return run.decode(name, kwargs) if run.decoder or run.cache.get_seq_length() else run.prefill(kwargs)


class CacheChoice(Patch):
    """Here `generate` has settled its options."""

    method = "_prepare_cache_for_generation"
    generation: Generate

    def __call__(self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        given = any(model_kwargs.get(name) is not None for name in CACHE_NAMES)
        prepare = self.original()
        result = prepare(generation_config, model_kwargs, *args, **kwargs)
        run = self.generation.current()
        if run and not run.longest:  # a later one is a call from within this call
            call = inspect.signature(prepare).bind(generation_config, model_kwargs, *args, **kwargs).arguments
            run.longest, run.returns_cache = max(1, call["max_cache_length"]), generation_config.return_dict_in_generate
            cache = cache_in(model_kwargs)
            plain = not given and _is_plain(generation_config, call["generation_mode"], cache)
            if plain and self.generation.is_stock():
                run.cache = cache
        return result


def _is_plain(options: Any, mode: Any, cache: Any) -> bool:
    """Whether nothing but the steps will touch the cache, and the caller has left the rest to us."""
    chosen = options.cache_implementation, options.compile_config, options.prefill_chunk_size
    if any(chosen) or options.disable_compile or options.is_assistant or mode not in ("greedy_search", "sample"):
        return False
    kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else set()
    return bool(kinds) and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class ContinuousBatching(Patch):
    """It knows only Transformers' own attention, by name."""

    method = "init_continuous_batching"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.session.selection and self.session.selection.copies:
            self.session.selection.undo()
            self.session.report._note("Continuous batching has put the model's own attn_implementation back.")
        return self.original()(*args, **kwargs)
