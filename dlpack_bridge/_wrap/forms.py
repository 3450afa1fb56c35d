from dlpack_bridge._trees.forms import *  # noqa: F403
