"""Public benchmark files, which are not part of the repository."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("TENFOLD_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the benchmark files in TENFOLD_TEST_DATA")
