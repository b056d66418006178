"""Picks a pipeline's members, their order and their layers from what they have measured. Plain functions."""

from .costs import cost_of
from .place import place
from .records import Layout, Links, Node, Shortfall

__all__ = ["Layout", "Links", "Node", "Shortfall", "cost_of", "place"]
