"""Which workers there are, which models they serve, and which pipelines they form."""
