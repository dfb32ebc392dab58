"""A function for each family of models, from Transformers' configuration to a `ModelSpec`."""

from warploom.models.families import llama, mistral, qwen
from warploom.models.families.registry import FAMILIES, architectures, describe

__all__ = ["FAMILIES", "architectures", "describe", "llama", "mistral", "qwen"]
