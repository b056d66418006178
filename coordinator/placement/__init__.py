"""Placement: picks a pipeline's members, their order and their layers from their profiles. Pure functions."""

from .costs import Infeasible, Layout, Links, Node, cost_of
from .search import place

__all__ = ["Infeasible", "Layout", "Links", "Node", "cost_of", "place"]
