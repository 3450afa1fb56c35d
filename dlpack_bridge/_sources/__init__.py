"""Sources that speak no protocol for memory: frames, Arrow, `__array__`, numbers and lists."""
