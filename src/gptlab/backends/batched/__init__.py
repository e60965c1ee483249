"""A run group: runs that share an architecture, trained as one model with a leading run dimension.

Shapes: N members, and then one run's dimensions.
"""
