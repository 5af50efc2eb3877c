"""Which nodes are materialised, and which stages are merged."""
