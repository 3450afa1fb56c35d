"""`wrap` for a kernel that `dlb::def` has declared: an operator and a custom call."""
