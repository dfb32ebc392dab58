"""The operators. Private: use the names in `warploom.__all__`."""

from warploom.runtime.versions import require

require("torch")
