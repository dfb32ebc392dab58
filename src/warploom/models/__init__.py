"""Models as data: their specifications, the layers that run them, and the loader of their weights."""

from warploom.runtime.versions import require

require("transformers")
