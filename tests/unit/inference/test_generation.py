import json
import shutil
from functools import partial

import numpy as np
import pytest

import shoal
from support.hub_folders import edit_config, run_holding
from support.in_process import programs_of, random_model
from support.jobs import CONFORMANCE, ROOT, TINY_LLAMA
from support.processes import shoal_command

CASE = CONFORMANCE / "llama"
STORED = ROOT / "tests/stored/format-1-stopped"
PROMPT = np.load(CASE / "tokens.npy")[0, :9].tolist()


@pytest.fixture(scope="module")
def generator():
    return shoal.Generator(CASE / "model")


def test_the_greedy_token_is_pytorchs_likeliest(generator):
    likeliest = np.load(CASE / "logits.npy")[0].argmax(-1)
    for length in (1, 2, 9):
        assert generator.generate(PROMPT[:length], max_tokens=1)["tokens"] == [
            likeliest[length - 1]
        ]


def test_the_streamed_pieces_are_the_text_and_a_seed_repeats_it(generator):
    pieces = []
    found = generator.generate(PROMPT, max_tokens=20, seed=3, on_text=pieces.append)
    assert len(pieces) > 1
    assert "".join(pieces) == found["text"] == bytes(found["tokens"]).decode(errors="replace")
    assert generator.generate(PROMPT, max_tokens=20, seed=3) == found


@pytest.mark.long
@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_token_stops_the_text(tmp_path, generator, file):
    tokens = generator.generate(PROMPT, max_tokens=8, seed=0)["tokens"]
    folder, ends = shutil.copytree(CASE / "model", tmp_path / "model"), [tokens[7], tokens[4]]
    if file == "config.json":
        edit_config(folder, eos_token_id=ends)
    else:
        (folder / file).write_text(json.dumps({"eos_token_id": ends}))
    found = shoal.generate(folder, PROMPT, seed=0)
    assert found == {"tokens": tokens[:5], "text": bytes(tokens[:4]).decode(errors="replace")}


@pytest.mark.long
def test_a_run_renders_a_chat_with_its_own_copy_of_the_template(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    data = {"train": tmp_path / "chats.jsonl", "chat_template": template, "seq_len": 32}
    stages = [{"name": "only", "steps": 1, "optimizer": {"lr": 0}}]
    job = shoal.Job(name="a", run_dir=tmp_path / "run", model=TINY_LLAMA, data=data, stages=stages)
    run = run_holding(job, random_model(programs_of(job)[0]))
    template.unlink()
    assert run.evaluate(tmp_path / "chats.jsonl")["sets"][0]["tokens"] == len("Hello") + 1
    generate = partial(shoal.Generator(run.run_dir).generate, max_tokens=8, seed=0)
    assert generate("Hi", chat=True) == generate([*b"user: Hi", 256, *b"assistant: "])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "PROMPT is empty"),
        ("\udcff", {}, "PROMPT is not UTF-8"),
        ([10**6], {}, "PROMPT has the token 1000000"),
        (["a", "b"], {}, "PROMPT should be a text"),
        ("a", {"chat": True}, "has no chat template"),
        ("a", {"max_tokens": 0}, "max_tokens = 0"),
    ],
)
def test_a_mistake_is_named(generator, prompt, options, message):
    with pytest.raises(shoal.JobError, match=message):
        generator.generate(prompt, **options)


@pytest.mark.long
def test_the_command_reads_standard_input_and_streams_what_a_run_generates(tmp_path):
    run = shoal.Run(shutil.copytree(STORED / "run", tmp_path / "run"))
    found = run.generate("the tide", max_tokens=12)
    done = shoal_command("generate", run.run_dir, "--max-tokens", 12, input="the tide\n")
    assert done.stdout == found["text"] + "\n"
    assert found["text"]
