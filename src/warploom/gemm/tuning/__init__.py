"""Tilings that `warploom tune` found faster than the cost model's: their stored form, their file, and their use."""
