"""Every public call on each kind of source, beside the line that a user would write."""
