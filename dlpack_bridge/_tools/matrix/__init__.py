"""The grid of hand-offs behind `dlpack-bridge matrix`."""
