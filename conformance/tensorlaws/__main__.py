import sys

from tensorlaws._cli import main

sys.exit(main())
