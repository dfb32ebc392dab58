"""Quantised and sparse weights. Each is a PackedWeight, whose WeightFormat has a module here and a line in registry."""
