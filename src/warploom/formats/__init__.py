"""Quantised and sparse weights: their stored forms, their meaning and their files."""
