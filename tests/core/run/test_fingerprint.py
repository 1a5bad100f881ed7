import json
import re
from dataclasses import asdict, make_dataclass
from pathlib import Path

import pytest

from tenfold.config import register
from tenfold.launch.compose import compose_config
from tenfold.launch.job import Job
from tenfold.rl.estimators import GRPO
from tenfold.run import fingerprint
from tenfold.run.fingerprint import Fingerprint


def get_override_fingerprint(*overrides):
    return Job(compose_config(["experiment=grpo", *overrides])).fingerprint


def get_settings_fingerprint(**settings):
    return Fingerprint.from_config(settings, None)


def test_only_result_affecting_settings_are_included():
    old = Fingerprint(**json.loads(json.dumps(asdict(get_override_fingerprint()))))
    ignored_overrides = [
        "train.steps=7",
        "train.save_every=3",
        "train.micro_tokens=9",
        "runner=local",
        "logger=none",
        "run_dir=x",
    ]
    new = get_override_fingerprint(
        *ignored_overrides, "resume=force", "sampler.max_rows=2", "seed=1", "loss.clip=null", "estimator=rloo"
    )
    assert new.list_changes_since(old) == [
        "estimator._target_: estimator/grpo -> estimator/rloo",
        "estimator.ddof: 1 -> None",
        "loss.clip: 0.2 -> None",
        "seed: 0 -> 1",
    ]


@pytest.mark.parametrize("key", ["path", "eval_path"])
def test_data_file_is_hashed_by_content_not_mtime(tmp_path, key):
    path = tmp_path / "data.csv"
    path.write_text("1")
    old = get_settings_fingerprint(task={key: str(path)})
    path.write_text("1")
    assert get_settings_fingerprint(task={key: str(path)}).list_changes_since(old) == []
    for change in (lambda: path.write_text("2"), path.unlink):
        change()
        assert get_settings_fingerprint(task={key: str(path)}).list_changes_since(old) == [
            f"the contents of {path} (task.{key})"
        ]


@pytest.mark.parametrize(
    ("edited", "change_count"), [("reward.py", 1), ("helper.py", 1), ("checks/units.py", 1), ("plot.py", 0)]
)
def test_reward_hash_includes_imported_modules(tmp_path, edited, change_count):
    (tmp_path / "checks").mkdir()
    sources = {"reward.py": "import os, helper", "helper.py": "from checks.units import x; import reward"}
    for name, source in (sources | {"checks/units.py": "x = (", "plot.py": ""}).items():
        (tmp_path / name).write_text(source)
    old = get_settings_fingerprint(reward={"path": str(tmp_path / "reward.py")})
    with (tmp_path / edited).open("a") as file:
        file.write("\nlimit = 2")
    assert (
        len(get_settings_fingerprint(reward={"path": str(tmp_path / "reward.py")}).list_changes_since(old))
        == change_count
    )


def test_model_directory_weights_are_hashed(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(bytes(2**23))
    old = get_settings_fingerprint(model={"name": str(tmp_path)})
    weights.write_bytes(bytes(2**22) + b"\1" * 2**22)
    assert get_settings_fingerprint(model={"name": str(tmp_path)}).list_changes_since(old) == [
        f"the contents of {tmp_path} (model.name)"
    ]


def test_hub_id_and_empty_path_name_no_file():
    assert get_settings_fingerprint(model={"name": "owner/model"}, task={"path": ""}).files == {}


@pytest.mark.parametrize(("edited", "changes"), [("stage.py", ["the source code"]), ("report/page.py", [])])
def test_source_hash_covers_every_package_in_use(tmp_path, monkeypatch, edited, changes):
    (tmp_path / "eleventh" / "report").mkdir(parents=True)
    (tmp_path / "eleventh" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def get_source_fingerprint(source):
        (tmp_path / "eleventh" / edited).write_text(source)
        fingerprint._hash_source.cache_clear()
        return get_settings_fingerprint(advantage={"_target_": "eleventh.stage.Mine"})

    assert get_source_fingerprint("x = 1").list_changes_since(get_source_fingerprint("x = 2")) == changes


def test_secrets_are_redacted_from_string_settings_only(monkeypatch):
    monkeypatch.setenv("MY_KEY", "12345678")
    actual = get_settings_fingerprint(seed=12345678, sampler={"url": "https://me:pw@host.invalid/12345678"})
    assert actual.settings == {"seed": 12345678, "sampler.url": "https://HIDDEN@host.invalid/HIDDEN"}


def test_moving_a_registered_class_keeps_the_settings():
    settings = []
    for module in ("tenfold.rl.before", "tenfold.rl.after"):
        register("estimator", "moved", make_dataclass("Moved", [], bases=(GRPO,), module=module))
        settings.append(get_settings_fingerprint(estimator={"_target_": f"{module}.Moved"}).settings)
    assert settings == [{"estimator._target_": "estimator/moved"}] * 2


@pytest.mark.skipif(not (Path(fingerprint.__file__).parents[5] / ".git").exists(), reason="needs a git checkout")
def test_get_git_commit_returns_hash_of_checkout():
    assert re.fullmatch(r"[0-9a-f]{12,}(-dirty)?", fingerprint.get_git_commit())
