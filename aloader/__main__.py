"""``python -m aloader``."""

import sys

from aloader.cli import main

if __name__ == "__main__":
    sys.exit(main())
