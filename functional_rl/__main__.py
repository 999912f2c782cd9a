"""`python -m functional_rl`."""

import sys

from functional_rl.cli import main

if __name__ == "__main__":
    sys.exit(main())
