"""Mooncake's Python API, served by kvferry."""

from ._missing import refusal_for

__getattr__ = refusal_for("mooncake")
