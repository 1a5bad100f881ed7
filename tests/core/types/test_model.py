"""Loading a model directory runs none of its code, and a corrupt one gives a short error."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import command
from tenfold.utils.errors import TenfoldError


class UnpickleDetector:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    model_directory = shutil.copytree(tiny_model(), tmp_path / "model")
    (model_directory / "custom_generate").mkdir()
    for name in ("remote.py", "custom_generate/generate.py"):
        (model_directory / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    (model_directory / "pytorch_model.bin").write_bytes(pickle.dumps(UnpickleDetector(tmp_path / "ran")))
    yield model_directory
    assert not (tmp_path / "ran").exists()


def run_evaluation(model_directory, *overrides):
    keys = ["experiment=eval", "scale=smoke", f"model.name={model_directory}", "sampling.max_tokens=2", *overrides]
    return command.run_in_process(model_directory.parent / "run", *keys)


def update_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_known_architecture_ignores_remote_code(model_directory):
    update_json(
        model_directory / "config.json",
        auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"},
    )
    update_json(model_directory / "tokenizer_config.json", auto_map={"AutoTokenizer": ["remote.Tokenizer", None]})
    assert run_evaluation(model_directory, "model.share_prefixes=false")["n"]


def test_architecture_requiring_remote_code_is_rejected(model_directory):
    update_json(model_directory / "config.json", model_type="strange", auto_map={"AutoConfig": "remote.Config"})
    with pytest.raises(TenfoldError, match="requires remote code"):
        run_evaluation(model_directory)


def test_pickled_weights_are_rejected(model_directory):
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(TenfoldError, match="safetensors format"):
        run_evaluation(model_directory)


def test_chat_template_is_sandboxed(model_directory):
    (model_directory / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(TenfoldError, match="chat template"):
        run_evaluation(model_directory)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "generation_config.json"])
def test_truncated_file_gives_one_line_error(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:60])
    with pytest.raises(TenfoldError, match=r"^model\.name: .*\Z"):
        run_evaluation(model_directory)
