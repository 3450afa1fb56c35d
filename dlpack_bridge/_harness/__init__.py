"""What both commands stand on: a process sandbox, and a console that can be stopped."""
