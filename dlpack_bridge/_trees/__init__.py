"""Nested containers: what is a leaf, and how a node is taken apart, rebuilt and named."""
