"""The jobs and the directory that a sweep command plans. No job runs here."""

import json
import sys
from pathlib import Path

import pytest

from tenfold.cli import main as cli
from tenfold.sweep import schedule
from tenfold.sweep.plan import SweepPlan
from tenfold.sweep.study import build_sweep, find_study
from tenfold.utils.errors import TenfoldError

PACKAGED_STUDIES = sorted(Path(__file__).parents[3].glob("packages/*/src/*/studies/*.yaml"))
GRID_STUDY = """
overrides: [experiment=oprl, scale=smoke]
baseline: plain
seeds: [0]
arms:
  tuned: {grid: {train.lr: [1e-4, 1e-3], estimator: [grpo, rloo]}}
  plain: {overrides: [advantage=outcome, train.prompts=2]}
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def multirun(monkeypatch):
    """A function that returns the plan of `tenfold -m ...`, through Hydra's sweeper and our launcher."""

    def plan_multirun(*arguments):
        plans = []
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        monkeypatch.setattr(schedule, "run_sweep", lambda sweep: plans.append(SweepPlan(sweep)))
        monkeypatch.setattr(sys, "argv", ["tenfold", "-m", "scale=smoke", *arguments])
        cli.main()
        return plans[0]

    return plan_multirun


def plan_study(text, *overrides):
    Path("mine.yaml").write_text(text)
    return SweepPlan(build_sweep(["mine.yaml"], overrides))


def get_labels(plan):
    return [entry.label for entry in plan.entries]


@pytest.mark.parametrize(
    "path",
    [  # a paper's main study is named after its package
        pytest.param(path, id=path.stem, marks=[] if path.stem == path.parents[3].name else pytest.mark.slow)
        for path in PACKAGED_STUDIES
    ],
)
def test_packaged_study_is_found_outside_checkout_and_composes(path):
    assert find_study([path.stem]).read_text() == path.read_text()
    plan = SweepPlan(build_sweep([path.stem], ["seed=0"]))
    assert plan.sweep.baseline in {entry.experiment.arm for entry in plan.entries}


def test_command_overrides_apply_to_all_arms_and_replace_seeds():
    plan = SweepPlan(build_sweep(["oprl", "main"], ["scale=smoke", "seed=3,4"]))
    assert get_labels(plan) == ["OPRL seed=3", "RLOO seed=3", "OPRL seed=4", "RLOO seed=4"]
    assert {entry.experiment.scale for entry in plan.entries} == {"smoke"}
    model_names = [list(entry.experiment.get_model_specs()) for entry in plan.entries[:2]]
    assert model_names == [["policy", "reward_model"], ["policy"]]


def test_validation_is_enabled_only_for_arms_with_grid():
    jobs = [entry.experiment for entry in plan_study(GRID_STUDY).entries]
    assert [(job.arm, job.eval.validation) for job in jobs] == [("tuned", True)] * 4 + [("plain", False)]
    assert len({(job.train.lr, type(job.estimator)) for job in jobs[:4]}) == 4


def test_command_override_takes_precedence_over_arms_and_grids():
    plan = plan_study(GRID_STUDY, "train.lr=0.5", "train.prompts=3", "estimator=grpo")
    assert get_labels(plan) == ["tuned seed=0", "plain seed=0"]
    assert {(entry.experiment.train.lr, entry.experiment.train.prompts) for entry in plan.entries} == {(0.5, 3)}


def test_swept_command_override_adds_grid_to_all_arms():
    plan = plan_study(GRID_STUDY, "train.lr=0.1,0.2", "estimator=grpo")
    assert get_labels(plan) == [f"{arm} train.lr={rate} seed=0" for arm in ("tuned", "plain") for rate in (0.1, 0.2)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seed:", "Key 'seed' not in 'StudyConfig'"),
        ("grid:", "gird:", "gird"),
        ("baseline: plain", "baseline: plane", "the baseline 'plane' is not one of"),
        ("baseline: plain", "", "baseline"),
        ("[0]", "[]", "seeds is empty"),
        ("[0]", "[one]", "seeds"),
        ("[grpo, rloo]", "[]", "a key without values"),
        ("[grpo, rloo]", "grpo", "estimator"),
        ("train.prompts=2", "seed=2", "plain sets `seed`"),
        ("train.prompts=2", "{train.prompts: 2}", "key=value"),
        ("arms:", "arms: [", "is not a study"),
        (GRID_STUDY, "- a", "mine.yaml"),
    ],
)
def test_invalid_study_error_names_cause(old, new, message):
    with pytest.raises(TenfoldError, match=message):
        plan_study(GRID_STUDY.replace(old, new))


def test_unknown_study_error_lists_available_studies():
    with pytest.raises(TenfoldError, match=r"no study 'oprl_nothing'.*oprl"):
        find_study(["oprl", "nothing"])


def test_multirun_arms_are_varying_overrides_except_seed(multirun):
    plan = multirun("experiment=oprl,grpo", "train.steps=3", "seed=range(2)")
    assert get_labels(plan) == [f"experiment={name} seed={seed}" for name in ("oprl", "grpo") for seed in (0, 1)]
    assert {entry.experiment.steps for entry in plan.entries} == {3}
    assert not list(Path().iterdir())  # no multirun/


def test_sweep_directory_depends_only_on_result_affecting_settings(multirun):
    first = multirun("experiment=oprl", "seed=0").directory
    assert first.parent == Path("outputs/oprl")
    assert multirun("seed=2,1", "experiment=oprl", "train.steps=9", "resume=force").directory == first
    assert multirun("experiment=oprl", "seed=0", "train.lr=0.1").directory != first


def test_job_composes_with_config_dir(multirun, tmp_path):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("name: me/mine")
    (entry,) = multirun("experiment=oprl", "model=mine", "--config-dir", "conf").entries
    assert entry.request.compose_job().build().model.name == "me/mine"  # outside Hydra's program, as in a job


def test_invalid_job_fails_sweep_before_start(multirun, capsys):
    with pytest.raises(SystemExit, match="1"):
        multirun("experiment=oprl", "train.group_size=4,1")
    errors = capsys.readouterr().err
    assert "train.group_size must be at least 2" in errors
    assert "train.group_size=1" in errors
    assert not list(Path().iterdir())


def test_locked_sweep_directory_is_rejected(multirun):
    plan = multirun("experiment=oprl", "run_dir=out")
    with plan.lock_directory(), pytest.raises(TenfoldError, match="Another sweep is running in out"):
        SweepPlan(plan.sweep).lock_directory().__enter__()


def test_duplicate_job_is_rejected(multirun):
    with (
        pytest.raises(TenfoldError, match="are the same job"),
        multirun("experiment=oprl", "seed=1,1").lock_directory(),
    ):
        pass


def test_sweep_record_is_redacted(multirun, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sesame-open")
    plan = multirun("experiment=oprl", "model.name=me/sesame-open,me/other")
    with plan.lock_directory():
        plan.save_record()
    text = (plan.directory / "sweep.json").read_text()
    assert "sesame" not in text
    assert json.loads(text)["command"] == "tenfold -m scale=smoke experiment=oprl model.name=me/HIDDEN,me/other"
