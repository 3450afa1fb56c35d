"""Calling a function that is written for one framework, the callee, from another, the caller."""
