"""Everything that crosses the network: messages, HTTP calls, the ring's control links and its process groups."""
