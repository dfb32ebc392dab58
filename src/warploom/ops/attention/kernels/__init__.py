"""The device code of attention, and the plans that launch it."""
