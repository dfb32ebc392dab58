"""The device code of attention, and the plans that launch it. A `call` here is what `Call.layouts()` returns."""
