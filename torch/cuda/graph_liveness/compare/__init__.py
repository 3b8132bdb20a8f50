"""The layer that compares a graph with what the program would do now."""

from . import _recapture  # noqa: F401

__all__: list[str] = []
