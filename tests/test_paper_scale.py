"""Each `scale=paper` config is consistent, has no laptop stand-in left in it, and runs with a tiny model."""

import json
import re

import pytest

import command
import tiny
from endpoint import MockEndpoint, get_request_text, make_agent_overrides, make_completion_response
from episode_builders import make_episode, make_turn
from tenfold.episode import Batch
from tenfold.launch import compose
from tenfold.orchestrator.update import iterate_minibatch_turns
from tenfold.tasks.datasets.hub import HubConfig
from tenfold_merf.demo.generator import Form, build_record, generate_unique_puzzles

RL_EXPERIMENTS = [
    "oprl task=webshop",
    "oprl task=visual_sokoban",
    "oprl task=sotopia",
    "merf",
    "rl_plus",
    "coderl_plus",
    "cpo",
    "reposearch_r1",
]
OTHER_EXPERIMENTS = ["inspectcoder sampler.base_url=http://127.0.0.1:1", "saber", "format_adapter", "selective_w2sg"]


def compose_paper_scale(experiment):
    return compose.compose_config(f"scale=paper experiment={experiment}".split())


@pytest.mark.parametrize("experiment", RL_EXPERIMENTS + OTHER_EXPERIMENTS)
def test_paper_scale_inherits_no_laptop_model_or_adapter(experiment):
    """A judge, a partner or a reward model that a scale file forgets would silently keep its laptop default."""
    config = compose.to_plain_dict(compose_paper_scale(experiment))
    assert not re.findall(r"SmolLM[\w.-]*|SmolVLM[\w.-]*", json.dumps(config))
    assert not config.get("train", {}).get("lora_rank")


@pytest.mark.parametrize("experiment", RL_EXPERIMENTS)
def test_paper_scale_batch_divides_evenly_among_workers(experiment):
    config = compose.build_experiment(compose_paper_scale(experiment))
    group = [make_episode(1, [make_turn(advantage=1.0)])] * config.train.group_size
    sizes = {len(turns) for turns in iterate_minibatch_turns(Batch(1, [group] * config.train.prompts), config)}
    assert len(sizes) == 1 and sizes.pop() % config.runner.workers == 0
    assert config.sampling.max_tokens <= (config.model.context or config.sampling.max_tokens)
    replicas = config.plan_replicas()["policy"]
    assert replicas.count * replicas.device_count == config.runner.workers * config.runner.gpus > 0


def make_hub_rows(hub, split):
    """A few made-up rows in the layout of each data set."""
    if "knights" in hub.name:
        puzzles = generate_unique_puzzles(3, list(Form))
        return [build_record(next(puzzles), 0) for _ in range(6)][slice(2) if "test" in split else slice(2, None)]
    return [make_hub_row(hub.name.lower(), f"{hub.name[:2]}{split[:2]}{index}", index) for index in range(12)]


def make_hub_row(name, text, index):
    chat, doubling = [{"role": "user", "content": text}], [{"input": "1", "output": "2"}]
    check = "def check(candidate):\n    assert candidate(1) == 2"
    function = {"prompt": "def f(x):\n", "entry_point": "f", "test": check}
    layouts = {
        "openr1": {
            "prompt": chat,
            "reward_model": {"ground_truth": "2"},
            "target": [{"role": "assistant", "content": r"<think>\nso</think>\boxed{2}"}],
        },
        "coderlplus": {
            "prompt": chat,
            "reward_model": {"ground_truth": json.dumps({"inputs": ["1"], "outputs": ["2"]})},
        },
        "humanevalpack": function | {"declaration": "def f(x):\n", "buggy_solution": "    return x"},
        "humaneval": function,
        "leetcode": function | {"prompt": "", "problem_description": text, "starter_code": ""},
        "code_generation": {"question_content": text, "starter_code": "", "metadata": "{}"}
        | dict.fromkeys(["public_test_cases", "private_test_cases"], json.dumps(doubling)),
        "execution": {"code": "def f(x): return x", "function_name": "f", "input": "f(1)", "output": "1"},
        "test_generation": {
            "question_content": text,
            "starter_code": "",
            "function_name": "f",
            "test": json.dumps(doubling),
        },
        "sciq": {"question": text, "correct_answer": "a", "distractor1": "b", "distractor2": "c", "distractor3": "d"},
        "boolq": {"question": f"is it {text}", "passage": text, "answer": bool(index % 2)},
    }
    return next((row for key, row in layouts.items() if key in name), {"question": text, "answer": "2"})


def write_tables(directory, tables):
    directory.mkdir()
    for name, rows in tables.items():
        (directory / name).write_text("\n".join(map(json.dumps, rows)))
    return directory


def write_local_data(directory):
    """Stand-ins for what the configs ask the user to download."""
    products = [{"asin": f"B{n}", "name": f"Mug {n}", "query": "mugs", "pricing": "$5"} for n in range(10)]
    wish = {"instruction": "I want a mug.", "instruction_attributes": ["clay"], "attributes": ["clay"]}
    shop = {
        "items_shuffle_1000.json": products,
        "items_ins_v2_1000.json": [{product["asin"]: wish for product in products}],
    }
    meetings = {
        "agent_profiles.jsonl": [{"pk": name, "first_name": name} for name in "AB"],
        "environment_profiles.jsonl": [
            {"pk": "e", "scenario": "A pier.", "agent_goals": ["Fish.", "Swim."], "relationship": 3}
        ],
        "env_agent_combo_storages.jsonl": [{"pk": "c", "env_id": "e", "agent_ids": ["A", "B"]}],
    }
    (scenario,) = meetings["environment_profiles.jsonl"]
    training = meetings | {"environment_profiles.jsonl": [scenario | {"scenario": "A lake."}]}
    questions = {"questions.jsonl": [{"question": f"What is {n}?", "answer": "It."} for n in range(10)]}
    (directory / "data").mkdir()
    for name, tables in {"webshop": shop, "sotopia": meetings, "sotopia-pi": training, "repository": questions}.items():
        write_tables(directory / "data" / name, tables)


def serve(request):
    """A format for Format-Adapter, and else a verdict that suits every judged task."""
    if "Invent" in get_request_text(request):
        return make_completion_response(
            json.dumps({"formats": [{"category": "c", "name": "Terse", "description": "Be terse."}]})
        )
    scales = dict.fromkeys(["goal", "believability", "knowledge", "relationship", "material_benefit"], 2)
    verdict = {"reasons": "", "score": 1, "secret": 0, "social_rules": 0} | scales
    return make_completion_response(json.dumps(verdict))


HERE = "sampler=torch runner.workers=1 runner.gpus=0 eval.problems=1 sampling.max_tokens=32"
STEP = f"{HERE} train.steps=1 train.prompts=2 train.group_size=2 loss.entropy=0.01"
RUNS = {
    "oprl": f"{STEP} task.rooms=20 task.max_moves=2 task.turns=2",
    "oprl task=webshop": f"{STEP} task.turns=2",
    "oprl task=visual_sokoban": f"{STEP} task.rooms=20 task.max_moves=2 task.turns=2 model.name=VISION "
    "advantage.model=TEXT",
    "oprl task=sotopia": f"{STEP} task.turns=2 task.partner.max_tokens=4 estimator=grpo JUDGE",
    "merf": STEP,
    "rl_plus": STEP,
    "coderl_plus": STEP,
    "cpo": f"{STEP} task.partner.model=TEXT task.partner.engine=torch task.partner.max_tokens=4 "
    "task.judge.model=TEXT task.judge.engine=torch task.judge.reading=probabilities "
    "~task.judge.options.colocate ~task.judge.options.tensor_parallel "
    "rollout.exchanges=1 arena.matches=1 arena.turns=1",
    "reposearch_r1": f"{STEP} rollout.iterations=3 task.limits.turns=2 task.root=data/repository "
    "task.path=data/repository/questions.jsonl JUDGE",
    "inspectcoder": "sampler.base_url=URL eval.problems=1",
    "saber": "runner.gpus=0 eval.problems=2 sampling.max_tokens=8 model.mask_id=1",
    "format_adapter": f"{HERE} formats.generator.model=remote formats.generator.base_url=URL formats.categories=1 "
    "formats.each=1 scorer.max_tokens=4",
    "selective_w2sg": "runner.workers=1 runner.gpus=0 weak.model.name=TEXT train.batch=4",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory, long = tmp_path_factory.mktemp("models"), {"max_position_embeddings": 32768}
    text = tiny.save_model(directory / "text", "qwen2", vocab_size=tiny.VOCAB_SIZE + len(tiny.VISION_TOKENS), **long)
    return {"TEXT": text, "VISION": tiny.save_vision_model(directory / "vision", "qwen2_5_vl", **long)}


@pytest.mark.parametrize("experiment", RUNS)
def test_paper_scale_runs_with_tiny_model(experiment, models, tmp_path, monkeypatch):
    monkeypatch.setattr(HubConfig, "read_split", make_hub_rows)
    monkeypatch.chdir(tmp_path)
    write_local_data(tmp_path)
    with MockEndpoint(serve) as endpoint:
        keys = f"experiment={experiment} scale=paper model.name=TEXT {RUNS[experiment]}"
        keys = keys.replace("JUDGE", " ".join(make_agent_overrides(endpoint, "task.judge")))
        for word, value in (models | {"URL": endpoint.url}).items():
            keys = keys.replace(word, str(value))
        summary = command.run_in_process(tmp_path / "run", *keys.split())
    assert summary["n"] and summary["score"] is not None
    if "train.steps=1" in keys:
        assert command.read_metrics(tmp_path / "run")[-1]["train/grad_norm"] > 0
        assert (tmp_path / "run/final/model.safetensors").exists()
