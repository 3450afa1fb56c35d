"""Where the C headers are."""

import os


def get_include() -> str:
    """Return the folder to pass to a compiler's `-I`, for `<dlpack_bridge/dlpack_bridge.h>`.

    Examples
    --------
    >>> import os
    >>> os.path.isfile(f"{get_include()}/dlpack_bridge/dlpack_bridge.h")
    True
    """
    package = os.path.dirname(os.path.abspath(__file__))
    installed = os.path.join(package, "include")
    # A source checkout keeps them beside the package.
    return (
        installed if os.path.isdir(installed) else os.path.join(os.path.dirname(package), "include")
    )
