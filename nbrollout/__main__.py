"""`python -m nbrollout`, for where the `nbrollout` command is not on the path."""

import sys

from nbrollout.cli import main

if __name__ == "__main__":
    sys.exit(main())
