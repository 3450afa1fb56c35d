"""Safetensors files that keep each tensor's layout.

docs/reference/formats.md specifies the format.

The safetensors package is the tests' oracle, but cannot do this work: its writer chooses the order
and alignment of the data and needs every tensor dense in memory at once, and its reader gives no
offsets to map.
"""
