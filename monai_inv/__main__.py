"""`python -m monai_inv` is `monai-inv`."""

import sys

from monai_inv.cli import main

if __name__ == "__main__":
    sys.exit(main())
