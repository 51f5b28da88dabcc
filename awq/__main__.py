"""`python -m awq`."""

import sys

from awq.cli import main

sys.exit(main())
