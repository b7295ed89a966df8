import sys

from forkguard.cli.main import main

sys.exit(main())
