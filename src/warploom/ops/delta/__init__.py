"""Gated DeltaNet: linear attention whose state is corrected by the delta rule."""
