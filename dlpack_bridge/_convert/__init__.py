"""The requirements of each call, the one planner, and the calls that are one plan."""
