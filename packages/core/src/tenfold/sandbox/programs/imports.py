"""Find the modules that source code imports, and which of them the sandbox's environment lacks."""

import re
from collections.abc import Iterable
from functools import cache

from tenfold.sandbox.client import Sandbox
from tenfold.sandbox.programs import script

IMPORT = re.compile(
    r"^[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w.]+(?: as \w+)?(?:, *[\w.]+(?: as \w+)?)*) *(?:$|[#;\r]))", re.M
)
# The PyPI distribution of each module whose name differs from it.
DISTRIBUTIONS = {
    "Crypto": "pycryptodome",
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cgi": "legacy-cgi",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "mpl_toolkits": "matplotlib",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


def list_imports(source: str) -> set[str]:
    """Return the top-level modules that `source` imports. It need not be a complete program."""
    clauses = [clause for match in IMPORT.finditer(source) for clause in (match[1] or match[2]).split(",")]
    return {clause.split()[0].partition(".")[0] for clause in clauses} - {"__future__"}


@cache
def _is_installed(module: str, python: str | None, isolate: bool) -> bool:
    source = f"import importlib.util\nassert importlib.util.find_spec({module!r})"
    with Sandbox(isolate=isolate, python=python).start(script.run, {"source": source}) as process:
        return process.channel.receive() is None


def find_missing_packages(modules: Iterable[str], sandbox: Sandbox) -> set[str]:
    """Return the names to install so that programs in `sandbox` can import `modules`."""
    missing = [module for module in modules if not _is_installed(module, sandbox.python, sandbox.isolate)]
    return {DISTRIBUTIONS.get(module, module) for module in missing}
