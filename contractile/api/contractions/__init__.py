"""contractile's own functions: each checks its arguments and builds a contraction."""
