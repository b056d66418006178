"""Placement: picks a pipeline's members, their order and their layers from their profiles. Pure functions."""

from .costs import Infeasible, Layout, Links, Node, cost_of
from .search import find_layout

__all__ = ["Infeasible", "Layout", "Links", "Node", "cost_of", "find_layout"]
