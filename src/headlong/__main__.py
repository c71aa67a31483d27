"""`python -m headlong` is the `headlong` command."""

import sys

from headlong.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
