"""`Spec`, and holding the arguments of a function or a kernel to one."""
