"""`wl.Engine`: paged cache, scheduler, decoder and the thread that drives them. Private: use `warploom.Engine`."""

from warploom.runtime.versions import require

require("transformers")
