"""The command as users run it: results, resuming, and bad input."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import command
from command import Command, make_tiny_oprl_overrides
from tenfold.cli import main as cli
from tenfold.launch import compose
from tenfold.launch.job import Job


@pytest.fixture
def tenfold(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status and output."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tenfold", *map(str, arguments)])
        try:
            cli.main()
            status = 0
        except SystemExit as error:
            status = error.code
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken") / "run"
    job = Job(
        compose.compose_config(make_tiny_oprl_overrides(tiny_model(), directory, "runner=local", "runner.cpus=1"))
    )
    job.execute(job.choose_directory())
    assert sum(row.get("prm/pairs", 0) for row in command.read_metrics(directory))
    return directory


def assert_same_run(directory, expected):
    assert command.read_metrics(directory) == command.read_metrics(expected)
    assert (directory / "samples.jsonl").read_text() == (expected / "samples.jsonl").read_text()
    torch.testing.assert_close(
        command.load_final_weights(directory), command.load_final_weights(expected), atol=0, rtol=0
    )


def test_killed_run_leaves_no_process_and_resumes_exactly(tiny_model, tmp_path, unbroken):
    directory = tmp_path / ("long-name-" * 12)  # longer than a socket's path may be
    arguments = make_tiny_oprl_overrides(tiny_model(), directory, "runner.cpus=1", "logger=wandb")
    with Command(arguments) as first:
        first.wait_for(lambda: len(command.read_metrics(directory)) > 3)
        first.process.send_signal(signal.SIGSTOP)
        sockets = [c for process in first.list_processes() for c in process.net_connections()]
        (raylet,) = [process.environ() for process in first.list_processes() if process.name() == "raylet"]
        commands = [word for process in first.list_processes() for word in process.cmdline()]
        first.process.kill()
        first.assert_no_processes_remain()
    assert not any("resource_tracker" in word for word in commands)
    assert (raylet["RAY_AUTH_MODE"], raylet["RAY_ENABLE_UV_RUN_RUNTIME_ENV"]) == ("token", "0")
    addresses = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not (directory / "summary.json").exists()

    output = command.run(arguments)
    assert "Resuming after step" in output and "1 threads" in output and str(directory) in output
    assert_same_run(directory, unbroken)
    assert {"config.yaml", "report.html", "checkpoints", "final"} <= {path.name for path in directory.iterdir()}
    assert command.read_summary(directory)["score"] == command.read_metrics(directory)[-1]["eval/score"]
    assert command.read_summary(directory)["score_before"] == command.read_metrics(directory)[0]["eval/score"]


def test_kill_during_ray_startup_leaves_no_process_or_directory(tiny_model, tmp_path):
    def find_raylet():
        with suppress(psutil.Error):
            return next(
                (process for process in running.list_processes() if process.name() == "raylet" and process.children()),
                None,
            )

    with Command(make_tiny_oprl_overrides(tiny_model(), tmp_path)) as running:
        running.wait_for(find_raylet)
        home = Path(find_raylet().environ()["HOME"])
        running.process.kill()
        running.assert_no_processes_remain()
    assert not home.exists()


def test_sigterm_to_every_process_saves_a_checkpoint(tiny_model, tmp_path, unbroken, tenfold):
    arguments = make_tiny_oprl_overrides(tiny_model(), tmp_path, "runner.cpus=1", "train.save_every=0")
    with Command([*arguments, "train.steps=1000"]) as first:
        first.wait_for(lambda: len(command.read_metrics(tmp_path)) > 1)
        for process in first.list_processes():  # as Slurm does
            process.terminate()
        assert "Stopped on request" in first.finish(143)
        first.assert_no_processes_remain()
    done = command.read_metrics(tmp_path)[-1]["step"]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{done:08}"]
    status, output = tenfold(*arguments, "runner=local", f"train.steps={max(6, done)}")
    assert status == 0 and f"Resuming after step {done}" in output
    assert command.read_metrics(tmp_path)[:7] == command.read_metrics(unbroken)


def test_finished_run_is_reported_continued_and_never_overwritten(tiny_model, tmp_path, unbroken, tenfold):
    directory = tmp_path / "run"
    arguments = make_tiny_oprl_overrides(tiny_model(), directory, "runner=local", "runner.cpus=1")
    assert tenfold(*arguments, "train.steps=4")[0] == 0
    assert "Resuming after step 4" in tenfold(*arguments)[1]
    assert_same_run(directory, unbroken)
    written = (directory / "summary.json").stat().st_mtime_ns
    assert "finished already" in tenfold(*arguments)[1]
    assert f"{directory}-2" in tenfold(*arguments, "seed=1", "train.steps=1")[1]
    assert (directory / "summary.json").stat().st_mtime_ns == written
    assert command.read_metrics(f"{directory}-2")[1] != command.read_metrics(directory)[1]


def test_damaged_checkpoint_falls_back_to_previous(tiny_model, tmp_path, unbroken, tenfold):
    directory = shutil.copytree(unbroken, tmp_path / "run")
    record = json.loads((directory / "run.json").read_text())
    (directory / "run.json").write_text(json.dumps(record | {"status": "running"}))
    next((directory / "checkpoints/step-00000006/policy").iterdir()).write_bytes(b"cut")
    status, output = tenfold(*make_tiny_oprl_overrides(tiny_model(), directory, "runner=local", "runner.cpus=1"))
    assert status == 0 and "is damaged" in output and "Resuming after step 4" in output
    assert_same_run(directory, unbroken)


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_grpo_learns_a_users_reward_on_their_file(tiny_model, tmp_path, tenfold, lora_rank):
    (tmp_path / "questions.csv").write_text("question;letter\n" + "".join(f"Say {n};{n % 10}\n" for n in range(40)))
    (tmp_path / "my.py").write_text(
        "def letters(completions, letter, **kwargs):\n"
        "    return [sum(c.isascii() and c.isalpha() for c in text) / 6 for text in completions]\n"
    )
    status, output = tenfold(
        "experiment=grpo", f"model.name={tiny_model()}", f"task.path={tmp_path}/questions.csv", "runner=local",
        f"reward.path={tmp_path}/my.py", "reward.name=letters", f"run_dir={tmp_path}/run", "logger=none",
        "sampling.max_tokens=6", "train.steps=20", "train.prompts=4", "train.lr=1e-2", "eval.temperature=1",
        "eval.samples=8", f"train.lora_rank={lora_rank}", "loss.kl=0.01", "runner.cpus=1",
    )  # fmt: skip
    assert status == 0, output
    summary = command.read_summary(tmp_path / "run")
    assert summary["score_before"] < 0.35 and summary["score"] > 0.55
    assert command.read_metrics(tmp_path / "run")[-1]["train/kl_reference"] > 0.1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("experiment=oprll", "There is no experiment 'oprll'. Choose from: "),
        ("scale=huge", "There is no scale 'huge'. Choose from: laptop, paper, smoke"),
        ("task=chess", "There is no task 'chess'"),
        ("train.stepz=3", "There is no key 'train.stepz'. Did you mean 'steps'?"),
        ("train.steps=many", "train.steps"),
        ("train.group_size=1", "train.group_size must be at least 2"),
        ("sampling.top_p=0.9", "sampling.top_p"),
        ("sampling.top_k=5", "sampling.top_k"),
        ("model.name=./nowhere", "there is no directory ./nowhere"),
        ("model.name=nobody/nothing", "nobody/nothing is neither a directory nor a model"),
        ("task.path=missing.csv", "there is no file missing.csv"),
        ("reward.path=missing.py", "there is no file missing.py"),
        ("model.context=20", "no room for a reply in the context of 20"),
        ("runner.workers=2", "use runner=ray"),
    ],
)
def test_bad_input_gets_a_short_message(tiny_model, tmp_path, tenfold, monkeypatch, override, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    given = ["experiment=grpo", f"model.name={tiny_model()}", f"run_dir={tmp_path}", "runner=local", "logger=none"]
    status, output = tenfold(*(item for item in given if item.split("=")[0] != override.split("=")[0]), override)
    assert status == 1 and message in output
    assert len(output.splitlines()) <= 4


def test_non_finite_loss_leaves_checkpoint_intact(tiny_model, tmp_path, tenfold):
    (tmp_path / "my.py").write_text(
        "def reward(completions, trainer_state, **_):\n"
        "    return [i * (1e300 if trainer_state.global_step == 2 else 1) for i in range(len(completions))]\n"
    )
    status, output = tenfold(
        "experiment=grpo", "scale=smoke", f"model.name={tiny_model()}", f"run_dir={tmp_path}/run", "runner=local",
        "logger=none", f"reward.path={tmp_path}/my.py", "estimator=rloo", "train.steps=4", "eval.every=0",
    )  # fmt: skip
    assert status == 1 and "not finite" in output
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"
    (weights,) = (tmp_path / "run/checkpoints/step-00000002/policy").iterdir()
    assert all(tensor.isfinite().all() for tensor in command.load_file(weights).values())


@pytest.mark.parametrize("scale", ["smoke", "laptop", "paper"])
@pytest.mark.parametrize("experiment", compose.list_experiments())
def test_every_shipped_config_builds(experiment, scale):
    needed = {"score": ["responses=some.jsonl"], "ask": ["question=Why"]}.get(experiment, [])
    needed += ["sampler.base_url=http://127.0.0.1:1"] * ((experiment, scale) == ("inspectcoder", "paper"))
    built = Job(compose.compose_config([f"experiment={experiment}", f"scale={scale}", *needed])).build()
    assert (built.experiment, built.scale) == (experiment, scale)


def test_help_and_config_errors_import_nothing_heavy():
    script = (
        "import sys; from tenfold.cli import main as cli; from tenfold.launch import compose, job\n"
        "job.Job(compose.compose_config(['experiment=oprl', 'scale=paper'])).build(); cli.main()\n"
        "print({'torch', 'ray', 'transformers', 'wandb', 'datasets', 'scipy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert "Online Process Reward Learning" in output and output.endswith("set()\n")
