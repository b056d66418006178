from .node_agent import NodeAgent

Attendant = NodeAgent
