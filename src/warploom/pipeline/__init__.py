"""Roles, rings and barriers, declared once in Python. Nothing in this package is public yet."""

__all__: list[str] = []
