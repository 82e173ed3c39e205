"""`python -m anydevice`."""

import sys

from .cli import main

sys.exit(main())
