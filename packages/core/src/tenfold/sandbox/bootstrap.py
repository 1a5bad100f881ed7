"""Start the sandbox server in any Python environment, including one that does not have Tenfold installed.

This file and the modules that run inside the sandbox use only the standard library, and the syntax of Python 3.10.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    del sys.path[0]  # this directory, whose modules would shadow installed ones
    # Ray kills a worker's children with SIGKILL. An orphaned server survives that, and removes its directories.
    if os.fork():
        os._exit(0)
    # Expose only this package: its parent directory may be the site-packages of another Python version.
    package = sys.modules["tenfold"] = ModuleType("tenfold")
    package.__path__ = [str(Path(__file__).parents[1])]
    import_module("tenfold.sandbox.server").main(*json.loads(sys.argv[1]))
