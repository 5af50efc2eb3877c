"""Rewrites that make a program over sparse arrays cost what their entries cost.

Users write ordinary nodes. ``patterns`` finds those that are zero wherever an entry is
absent, ``offsets`` takes centring out of sums and products, and ``lowering`` leaves a
sparse node to be read only by a node that can do so.
"""
