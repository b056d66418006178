"""Jobs and the cluster, as a terminal shows them."""
