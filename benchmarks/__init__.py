"""Crossdock's benchmarks. Run `python -m benchmarks` in the repository's root to list them.

A benchmark is a module of a sub-package that defines `main(options)`, and `add_arguments(parser)`
if it has options. Its name is the module's, with hyphens, and its docstring is its help.
"""

import sys
from pathlib import Path

# The fake engines and the code that starts routers are shared with the tests, as `support`.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
