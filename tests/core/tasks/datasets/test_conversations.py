"""Rows with conversations, tools and images: their prompts, references and training targets."""

import base64
import io
import json

import datasets
import pytest
from PIL import Image

import command
import tiny
from data_files import make_message, write_jsonl
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.config import SamplingConfig
from tenfold.sampling.torch import TorchSampler
from tenfold.tasks.base import Split
from tenfold.tasks.code import CodeTask
from tenfold.tasks.qa import QuestionTask
from tenfold.tasks.replay import replay_conversation
from tenfold.types import images
from tenfold.types.messages import get_images
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import TenfoldError

TOOL = {
    "type": "function",
    "function": {"name": "get_tide", "parameters": {"properties": {"port": {"type": "string"}}}},
}
FUNCTION = {"name": "get_tide", "arguments": {"port": "Cork"}}
OPENAI_CALL = {"type": "function", "function": FUNCTION | {"arguments": '{"port": "Cork"}'}}
OPENAI_ROW = {
    "messages": [
        make_message("user", [{"type": "text", "text": "Tide?"}]),
        make_message("assistant", None, tool_calls=[OPENAI_CALL], reasoning_content="Look it up."),
        make_message("tool", "HW=0640"),
        make_message("assistant", "6:40"),
    ],
    "tools": [TOOL],
}
SHAREGPT_ROW = {
    "conversations": [
        {"from": "human", "value": "Tide?"},
        {"from": "gpt", "value": "<think>\nLook it up.\n</think>\n"},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "observation", "value": "HW=0640"},
        {"from": "gpt", "value": "6:40"},
    ],
    "tools": json.dumps([TOOL]),
}
TOOL_TEMPLATE = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" + tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}CALL {{ call.function | tojson }}{% endfor %}",
)


def load_problem(directory, row, task_type=QuestionTask, **settings):
    return task_type(write_jsonl(directory / "rows.jsonl", [row]), **settings).problems(Split.all)[0]


def get_prompt(problem):
    return problem.task.environment(problem).messages


def create_sampler(directory, template):
    tiny.save_model(directory)
    (directory / "chat_template.jinja").write_text(template)
    sampler = TorchSampler()
    sampler.renderer = ChatRenderer(ModelConfig(str(directory)))
    return sampler


def decode_targets(problem, sampler):
    turns = replay_conversation(problem, problem.data.conversation.first_target_index, sampler, SamplingConfig()).turns
    return [sampler.renderer.tokenizer.decode(turn.get_sample().response) for turn in turns]


@pytest.mark.parametrize("row", [OPENAI_ROW, SHAREGPT_ROW], ids=["openai", "sharegpt"])
def test_last_assistant_turn_is_reference_and_not_prompt(tmp_path, row):
    problem = load_problem(tmp_path, row)
    assert [message["role"] for message in get_prompt(problem)] == ["user", "assistant", "tool"]
    assert problem.data.answers == ["6:40"] and problem.data.columns["answer"] == "6:40"


def test_code_prompt_excludes_final_assistant_turn(tmp_path):
    messages = [make_message("user", "Print 1"), make_message("assistant", "```python\nprint(1)\n```")]
    problem = load_problem(tmp_path, {"prompt": messages, "inputs": [""], "outputs": ["1"]}, CodeTask)
    assert get_prompt(problem) == messages[:1]


def test_random_model_earns_no_score_from_reference_turn(tmp_path, tiny_model):
    row = {
        "messages": [make_message("user", "Capital?"), make_message("assistant", r"\boxed{Paris}")],
        "answer": "Paris",
    }
    overrides = [f"task.path={write_jsonl(tmp_path / 'rows.jsonl', [row])}", f"model.name={tiny_model()}"]
    summary = command.run_in_process(
        tmp_path / "run", "experiment=eval", "scale=smoke", "task.question=messages", *overrides
    )
    assert summary["score"] == 0


def test_targets_use_template_format_for_calls_and_reasoning(tmp_path):
    sampler, problem = create_sampler(tmp_path, TOOL_TEMPLATE), load_problem(tmp_path, OPENAI_ROW)
    assert decode_targets(problem, sampler) == [f"[Look it up.]CALL {json.dumps(FUNCTION)}<|end|>", "6:40<|end|>"]
    messages = get_prompt(problem)
    expected = sampler.renderer.tokenizer.apply_chat_template(
        messages, [TOOL], add_generation_prompt=True, return_dict=False
    )
    assert sampler.renderer.encode_prompt(messages) == expected


@pytest.mark.parametrize("row", [OPENAI_ROW, SHAREGPT_ROW], ids=["openai", "sharegpt"])
def test_template_without_tool_support_loses_nothing(tmp_path, row):
    sampler, problem = create_sampler(tmp_path, tiny.TEMPLATE), load_problem(tmp_path, row)
    call = f"<think>\nLook it up.\n</think>\n\n<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call><|end|>"
    assert decode_targets(problem, sampler) == [call, "6:40<|end|>"]
    assert json.dumps(TOOL) in sampler.renderer.tokenizer.decode(sampler.renderer.encode_prompt(get_prompt(problem)))


def test_sft_trains_every_assistant_turn_except_weight_zero(tmp_path, tiny_model):
    messages = [make_message("user", "Hi"), make_message("assistant", "Bad", weight=0), *OPENAI_ROW["messages"]]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [*messages, make_message("user", "Thanks")]}])
    overrides = ["scale=smoke", "train.steps=1", "eval.every=0", f"task.path={path}", f"model.name={tiny_model()}"]
    command.run_in_process(tmp_path / "run", "experiment=sft", *overrides)
    first, second = (turn["response"] for turn in command.read_transcripts(tmp_path / "run")[0]["turns"])
    assert "get_tide" in first and second == "6:40"
    assert command.read_metrics(tmp_path / "run")[0]["train/grad_norm"] > 0


def test_prompt_column_turns_are_not_targets(tmp_path):
    prompt = [make_message("user", "1+1"), make_message("assistant", "2"), make_message("user", "2+2")]
    problem = load_problem(tmp_path, {"prompt": prompt, "completion": [make_message("assistant", "4")]})
    assert decode_targets(problem, create_sampler(tmp_path, tiny.TEMPLATE)) == ["4<|end|>"]


def test_json_completion_is_not_a_conversation(tmp_path):
    completion = '[{"role": "CEO", "name": "Ada"}]'
    assert load_problem(tmp_path, {"prompt": "Extract", "completion": completion}).data.solution == completion


def test_parquet_null_fields_do_not_reach_tools(tmp_path):
    other = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"x": {"type": "int"}}}}}
    datasets.Dataset.from_list([{"question": "q", "tools": [TOOL, other]}]).to_parquet(tmp_path / "rows.parquet")
    problem = QuestionTask(str(tmp_path / "rows.parquet")).problems(Split.all)[0]
    assert get_prompt(problem)[0]["tools"] == [TOOL, other]


@pytest.mark.parametrize("template_end", ["<think>\n", "<think>"])
def test_thinking_opened_by_template_starts_reply_once(tmp_path, template_end):
    sampler = create_sampler(tmp_path, tiny.TEMPLATE.replace("assistant\n", "assistant\n" + template_end))
    question, trace = make_message("user", "Hi"), f"{template_end}So</think>4"
    for messages in ([question], [question, make_message("assistant", f"{template_end}So")]):
        turn = sampler.encode_turn(messages, trace, SamplingConfig(), (), None)
        assert turn.reply == trace
        assert sampler.renderer.tokenizer.decode(turn.get_sample().prompt + turn.get_sample().response).endswith(
            f"assistant\n{trace}<|end|>"
        )
    turn = sampler.encode_turn([question], "4", SamplingConfig(), (), None)
    assert turn.reply == f"{template_end}</think>\n\n4"


def encode_image(colour, file_format="PNG"):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), file_format)
    return file.getvalue()


def test_image_cell_forms_give_the_same_pixels(tmp_path):
    (tmp_path / "red.bmp").write_bytes(encode_image("red", "BMP"))
    encoded = base64.b64encode(encode_image("red")).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    rows = [
        {"question": "q", "image": "red.bmp"},
        {"question": "q", "images": [encoded]},
        {"prompt": [make_message("user", [part])]},
        {"prompt": [make_message("user", [{"type": "image"}])], "images": [{"path": "red.bmp"}]},
    ]
    for row in rows:
        (image,) = get_images(get_prompt(load_problem(tmp_path, row)))
        assert images.decode_image(image).getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(TenfoldError, match=r"row 1 .* no file 'blue\.png'"):
        load_problem(tmp_path, {"question": "q", "image": "blue.png"})


def test_images_replace_their_placeholders_and_distinguish_questions(tmp_path):
    colours = [("red", "blue"), ("blue", "red")]
    rows = [{"question": "A<image>B<image>C", "images": list(map(encode_image, pair))} for pair in colours]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    task = QuestionTask(str(tmp_path / "rows.parquet"))
    assert len(task.problems(Split.train)) == len(task.problems(Split.test)) == 1
    renderer = ChatRenderer(ModelConfig(tiny.save_vision_model(tmp_path / "model", "idefics3")))
    messages = get_prompt(task.problems(Split.all)[0])
    red, blue = map(renderer.image_processor.get_token_ids, get_images(messages))
    first, second, third = map(renderer.tokenizer.encode, ["<|start|>user\nA", "B", "C<|end|>\n<|start|>assistant\n"])
    assert renderer.encode_prompt(messages) == first + red + second + blue + third
