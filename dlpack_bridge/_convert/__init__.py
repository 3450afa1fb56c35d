"""What each call needs of a tensor, the plan that meets it, and the calls built on those."""
