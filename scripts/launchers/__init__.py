"""The parts of `towline launch`. Read startup, then node_agent, then its transports: ssh and ray_cluster."""
