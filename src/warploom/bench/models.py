"""The Hugging Face models that the commands take: finding one, telling its kind, and making inputs for it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from torch import nn
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_MAPPING,
)

from warploom.bench import Refusal, one_line, refusing
from warploom.models.families import describe
from warploom.models.importers import find_importer

ENCODER, CAUSAL, IMAGE = "text encoder", "causal language model", "image model"
_SUPPORTED = "text encoders, causal language models and image models are supported"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Any
    model_class: Any
    kind: str
    dtype: torch.dtype
    quant_method: str | None = None  # with one, it is the text model alone, and the engine's loader reads it

    def load(self) -> Any:
        with refusing(Exception, prefix=f"cannot load the weights of {self.name}: "):  # each format has its own errors
            return self.model_class.from_pretrained(self.name, dtype=self.dtype, trust_remote_code=False).eval()

    def unwritten(self, model_class: Any) -> Any:
        """Its weights take no room, and may hold anything. A constructor can fail in any way on a bad configuration."""
        with refusing(Exception, prefix=f"cannot build {self.name} from its config.json: "), no_init_weights():
            model = model_class._from_config(self.config, dtype=self.dtype).eval()
        model.tie_weights()  # which no_init_weights skips, though a tied head is not quantised
        return model

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def positions(self) -> int:
        """The most tokens that it takes, or 0 for no stated limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0

    def length(self, asked: int | None) -> int:
        """Tokens, or the side of an image in pixels."""
        if self.kind == IMAGE:
            size = getattr(self.config, "image_size", None) or 224
            return asked or (size if isinstance(size, int) else size[0])
        limit = self.positions
        if asked and 0 < limit < asked:
            raise Refusal(f"--length is {asked}, but {self.name} has only {limit} positions")
        return asked or (limit if 0 < limit < 128 else 128)

    def inputs(self, batch: int, length: int, device: str) -> dict[str, torch.Tensor]:
        """Random, unpadded, and the same on every run."""
        generator = torch.Generator().manual_seed(0)
        # RuntimeError is PyTorch's word for a lack of the host's memory too.
        with refusing(RuntimeError, prefix=f"cannot make inputs of batch {batch} and length {length}: "):
            if self.kind == IMAGE:
                shape = batch, getattr(self.config, "num_channels", 3), length, length
                return {"pixel_values": torch.randn(shape, generator=generator).to(device, self.dtype)}
            tokens = torch.randint(self.config.get_text_config().vocab_size, (batch, length), generator=generator)
            return {"input_ids": tokens.to(device)}

    def cannot_run(self, error: Exception) -> Refusal:
        given = "pixel_values" if self.kind == IMAGE else "input_ids"
        return Refusal(f"{self.name} does not run in stock PyTorch on these {given} alone: {one_line(error)}")


def has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


def lay_out(model: nn.Module, inputs: dict[str, torch.Tensor], layout: torch.memory_format) -> dict[str, torch.Tensor]:
    """Give the convolutions' weights a layout, and return the inputs with their images in it."""
    nn.utils.convert_conv2d_weight_memory_format(model, layout)
    return {name: item.contiguous(memory_format=layout) if item.dim() == 4 else item for name, item in inputs.items()}


def _read_config(name: str, revision: str | None) -> Any:
    path = Path(name)
    if (path.exists() or name.startswith((".", "/", "~"))) and not (path / "config.json").is_file():
        raise Refusal(f"{name} is not a folder with a config.json, as save_pretrained writes")
    try:
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # from the hub, the file system, JSON, or the configuration's own checks
        if isinstance(error.__cause__, GatedRepoError):
            raise Refusal(f"{name} is gated: accept its terms on huggingface.co, and run `hf auth login`") from error
        if "trust_remote_code" in str(error) or "custom code" in str(error):
            raise Refusal(f"{name} needs code of its own, which warploom never runs") from error
        if isinstance(error, OSError) and not path.exists():
            raise Refusal(f"{name} is not a folder, and Hugging Face did not give it: {one_line(error)}") from error
        raise Refusal(f"cannot open the model {name}: {one_line(error)}") from error


def base_class(config: Any) -> Any:
    """What AutoModel would choose, or None."""
    found = MODEL_MAPPING.get(type(config), None)
    return found[0] if isinstance(found, tuple) else found


def _model_class(name: str, config: Any) -> Any:
    """The class that saved the checkpoint, so that all its weights are used."""
    names = config.architectures or []
    if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
        raise Refusal(f"architectures in the config.json of {name} must be a list of class names, not {names!r:.60}")
    for architecture in names:
        found = getattr(transformers, architecture, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if (found := base_class(config)) is None:
        raise Refusal(f"Transformers has no model class for {name}, a {config.model_type}")
    return found


def _kind(name: str, config: Any, model_class: Any) -> str:
    if config.is_encoder_decoder:
        raise Refusal(f"{name} is an encoder-decoder model ({config.model_type}); {_SUPPORTED}")
    if model_class.main_input_name == "pixel_values":
        return IMAGE
    if model_class.main_input_name != "input_ids" or not hasattr(config.get_text_config(), "vocab_size"):
        raise Refusal(f"{name} takes neither text nor images alone ({config.model_type}); {_SUPPORTED}")
    return CAUSAL if model_class.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() else ENCODER


def find(name: str, dtype: str | None, *, quantized: bool = False, revision: str | None = None) -> Checkpoint:
    """Reads only the configuration. quantized: whether the caller takes a quantised checkpoint."""
    name = os.path.expanduser(name)
    config = _read_config(name, revision)
    default = torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float16
    chosen = getattr(torch, dtype) if dtype else default
    with refusing(ValueError):
        importer = find_importer(config, name, revision)
        if not importer:
            model_class = _model_class(name, config)
            return Checkpoint(name, config, model_class, _kind(name, config, model_class), chosen)
        if not quantized:
            raise Refusal(f"{name} is quantised, and this command takes only floating-point weights")
        if describe(config).overflows_fp16 and not dtype:
            chosen = torch.bfloat16
    text = config.get_text_config()
    vars(text).pop("quantization_config", None)
    return Checkpoint(name, text, MODEL_FOR_CAUSAL_LM_MAPPING[type(text)], CAUSAL, chosen, importer.method)
