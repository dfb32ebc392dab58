"""Adapters that put the operators into existing models."""
