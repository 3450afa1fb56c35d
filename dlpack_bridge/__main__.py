"""python -m dlpack_bridge"""

import sys

from dlpack_bridge._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
