"""The kinds of node, one in each file. ``base.Node`` states what a kind provides."""
