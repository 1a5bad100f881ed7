"""Installing as a stranger would: outside the checkout, and in an environment that has never seen Tenfold."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAPERS = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml") if path.parent.name != "core")

ALONE = """
import sys
from tenfold.launch import compose
compose.entry_points = lambda group, find=compose.entry_points: find(group=group, name=sys.argv[1])
for scale in ("smoke", "laptop"):
    compose.build_experiment(compose.compose_config([f"experiment={sys.argv[1]}", f"scale={scale}"]))
print(*{name.partition(".")[0] for name in sys.modules if name.startswith("tenfold_")})
"""


@pytest.mark.parametrize("paper", PAPERS)
def test_paper_builds_with_the_core_alone(paper):
    assert subprocess.check_output([sys.executable, "-c", ALONE, paper], text=True) == f"tenfold_{paper}\n"


@pytest.mark.slow
def test_installation_methods_work(tmp_path):
    """The smallest comes first, so that it finds no library that only another way declares."""
    python, uv = tmp_path / "venv/bin/python", Path(sys.executable).with_name("uv")
    pinned = ["--quiet", "--constraint", ROOT / "constraints.txt"]

    def call(*words, status=0):
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def try_out(name, *requirements):
        call(uv, "pip", "uninstall", "--python", python, "tenfold", "tenfold-core", "tenfold-oprl")
        call(uv, "pip", "install", "--python", python, *pinned, *requirements)
        assert str(tmp_path) in call(python, "-c", "import tenfold; print(tenfold.__file__)")
        call(tenfold, "experiment=oprl", "scale=smoke", f"run_dir={name}")
        assert json.loads((tmp_path / name / "summary.json").read_text())["steps"] == 2
        assert (tmp_path / name / "report.html").exists()
        assert "oprl_ablations" in call(tenfold, "study", "nothing", status=1)
        return [paper for paper in PAPERS if f"\n  {paper} " in call(tenfold, "--help")]

    tenfold = python.with_name("tenfold")
    call(sys.executable, "-m", "venv", "venv")
    assert try_out("parts", ROOT / "packages/core", ROOT / "packages/oprl") == ["oprl"]
    assert "pip install ./packages/merf" in call(tenfold, "experiment=merf", status=1)
    assert "pip install ./packages/merf" in call(tenfold, "study", "merf", status=1)
    call(uv, "build", "--wheel", "--out-dir", "dist", ROOT)
    assert try_out("wheel", *tmp_path.glob("dist/*.whl")) == PAPERS
    assert try_out("git", f"git+file://{ROOT}") == PAPERS
