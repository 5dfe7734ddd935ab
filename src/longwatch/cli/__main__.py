import sys

from longwatch.cli import main

sys.exit(main())
