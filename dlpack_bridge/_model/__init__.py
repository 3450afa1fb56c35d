"""Errors, dtypes, devices, layouts, views and host copies. Nothing here knows a framework."""
