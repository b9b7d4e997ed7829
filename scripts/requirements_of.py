"""Print an installed distribution's requirements, less its extras and its torch builds."""

import sys
from importlib.metadata import requires

for requirement in requires(sys.argv[1]):
    if not requirement.startswith("torch") and "extra ==" not in requirement:
        print(requirement)
