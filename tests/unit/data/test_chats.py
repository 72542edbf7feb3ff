"""Chats are rendered by their template, and only the assistant's replies carry loss."""

import json
import re
import shlex
import shutil
import subprocess

import pyarrow as pa
import pyarrow.parquet
import pytest

import shoal
from shoal.data.tokenizers import load_tokenizer
from shoal.driver.preflight import check_job
from support.chats import (
    CHATML,
    first_batch,
    reply,
    scored_texts,
    user,
    write_chats,
    write_tokenizer,
)
from support.hub_folders import run_holding
from support.in_process import programs_of
from support.jobs import ROOT, moe_job
from support.published import GRANITE, PUBLISHED, SMOLLM2, needs_granite, needs_smollm2

SMOLLM2_CASE = PUBLISHED / "smollm2-135m"
TWO_TURNS = [{"role": "system", "content": "S"}, user("q1"), reply("a1"), user("q2"), reply("é2")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chatml(turn, prompt=PROMPT):
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n" + turn + "{% endfor %}" + prompt


FORGETS_REASONING = chatml(
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n"
)
CALLS_TOOLS = chatml(
    "{{ m.content or '' }}{% for c in m.tool_calls %}<|call|>{{ c.function | tojson }}{% endfor %}"
    "{% if m.role == 'tool' %} from {{ messages[loop.index0 - 1].tool_calls[0].function.name }}"
    "{% endif %}<|done|>\n"
)
MOVES_SYSTEM_PROMPT = (
    "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[INST] {{ messages[0].content + ' ' if loop.revindex <= 2 }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
NEXT_ROLE_ENDS_A_TURN = (
    "{% for m in messages %}{{ '<|call|>' if m.role == 'assistant' else '<|done|>' }}"
    "{{ m.content }}{% endfor %}{{ '<|call|>' if add_generation_prompt }}"
)
PLAIN_TEXT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n\n{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


@pytest.fixture
def scored(folder):
    def scored(*records, template=CHATML, **data):
        tokenizer = write_tokenizer(folder / "tok", template)
        write_chats(folder / "chats.jsonl", *records)
        return scored_texts(first_batch(folder, tokenizer=tokenizer, **data), tokenizer)

    return scored


def notices_of(folder, **data):
    data = {"train": "chats.jsonl", "tokenizer": "tok", "seq_len": 400} | data
    notices = check_job(moe_job(folder, data=data, model={"vocab_size": 300})).notices
    return [notice for notice in notices if notice.startswith("data.")]


def test_text_beside_messages_is_read_as_in_shoal_0_1_with_a_notice(folder, scored):
    record = {"text": "plain", "messages": [user("q"), reply("a")]}
    assert scored(record, column="messages") == ["a<|im_end|>"]
    assert notices_of(folder, column="text") == []
    assert scored(record) == ["plain<|im_end|>"]
    [notice] = notices_of(folder)
    assert "only the text is read" in notice


def test_a_chat_is_its_rendering_and_no_token_more(folder):
    tokenizer = write_tokenizer(folder / "tok")
    write_chats(folder / "chats.jsonl", [user("q"), reply("a")], [user("r"), reply("b")])
    batch = first_batch(folder, tokenizer=tokenizer, seq_len=50)
    start, end = 257, 258
    chats = [
        [start, *f"user\n{q}".encode(), end, 10, start, *f"assistant\n{a}".encode(), end, 10]
        for q, a in ("qa", "rb")
    ]
    assert batch["inputs"][0].tolist() == [*chats[0], *chats[1], 0, 0, 0, 0]
    assert batch["positions"][0, :46].tolist() == [*range(23), *range(23)]
    assert scored_texts(batch, tokenizer) == ["a<|im_end|>", "b<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "messages", "wanted"),
    [
        (CHATML, TWO_TURNS, ["a1<|im_end|>", "é2<|im_end|>"]),
        (CHATML, [user("a"), reply("a"), user("a"), reply("")], ["a<|im_end|>", "<|im_end|>"]),
        (CHATML, [user("q"), reply("say <|im_end|> \n")], ["say <|im_end|> \n<|im_end|>"]),
        (
            CHATML,
            [reply("Hi"), user("q"), reply("a"), user("bye")],
            ["Hi<|im_end|>", "a<|im_end|>"],
        ),
        (CHATML, [user("q"), reply("bad", weight=0), user("q"), reply("a")], ["a<|im_end|>"]),
        (CHATML, {"messages": json.dumps([user("q"), reply("a")])}, ["a<|im_end|>"]),
        (CHATML, [user("q"), reply([{"type": "text", "text": t} for t in "ab"])], ["ab<|im_end|>"]),
        (
            chatml("{% generation %}{{ m.content }}{% endgeneration %}<|done|>\n<|im_start|>"),
            [user("q"), reply("a")],
            ["a<|done|>"],
        ),
        (
            FORGETS_REASONING,
            [user("q1"), reply("<think>1</think>a1"), user("q2"), reply("<think>2</think>a2")],
            ["a1<|im_end|>", "<think>2</think>a2<|im_end|>"],
        ),
        (
            CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif"),
            [user("q1"), reply("<b>a1"), user("q2"), reply("<think>a2")],
            ["<b>a1<|im_end|>", "a2<|im_end|>"],
        ),
        (MOVES_SYSTEM_PROMPT, TWO_TURNS, [" a1<|im_end|>", " é2<|im_end|>"]),
        (
            CALLS_TOOLS,
            [user("q"), reply(None, tool_calls=[CALL]), {"role": "tool", "content": 2}, reply("a")],
            ['<|call|>{"name": "add", "arguments": {"x": 1}}<|done|>', "a<|done|>"],
        ),
        (chatml("{{ m.content[::-1] }}<|im_end|>\n"), TWO_TURNS, ["1a<|im_end|>", "2é<|im_end|>"]),
        (NEXT_ROLE_ENDS_A_TURN, TWO_TURNS, ["a1<|done|>", "é2"]),
        (PLAIN_TEXT, TWO_TURNS, ["a1 END", "é2 END"]),
    ],
    ids=range(15),
)
def test_a_reply_runs_from_its_prompt_through_its_end_of_turn(scored, template, messages, wanted):
    assert scored(messages, template=template) == wanted


def test_a_prompt_of_messages_carries_no_loss(scored):
    record = {"prompt": [user("q1"), reply("a1"), user("q2")], "completion": [reply("a2")]}
    assert scored(record) == ["a2<|im_end|>"]


def test_a_role_that_the_template_tests_for_is_known(scored):
    template = chatml("{{ '>' if m['role'] in ['tool', 'ipython'] }}{{ m.content }}<|im_end|>")
    assert scored([{"role": "ipython", "content": "1"}, reply("a")], template=template)


def test_parquet_gives_the_template_its_variables_and_no_null_fields(folder):
    turn = "{{ tools[0].name }} {{ mood }} {{ 'tool_calls' in m }} {{ m.content }}<|im_end|>"
    tokenizer = write_tokenizer(folder / "tok", chatml(turn))
    record = {
        "turns": [user("q") | {"tool_calls": [CALL]}, reply("a")],
        "tools": '[{"name": "add"}]',
        "chat_template_kwargs": {"mood": "calm"},
    }
    pyarrow.parquet.write_table(pa.Table.from_pylist([record]), "a.parquet")
    batch = first_batch(folder, train="a.parquet", column="turns", tokenizer=tokenizer)
    assert scored_texts(batch, tokenizer) == ["add calm False a<|im_end|>"]


@pytest.mark.parametrize("source", ["own.jinja", "tok", "tok/tokenizer_config.json"])
def test_the_job_can_give_a_template_and_the_export_gets_it(folder, source):
    template = PLAIN_TEXT.replace(" END", "{{ eos_token }}")
    (folder / "own.jinja").write_text(template)
    write_tokenizer(folder / "tok", template)
    write_chats(folder / "chats.jsonl", TWO_TURNS)
    batch = first_batch(folder, chat_template=source)
    assert scored_texts(batch, "bytes") == ["a1<|endoftext|>", "é2<|endoftext|>"]
    job = moe_job(folder, data={"train": "chats.jsonl", "chat_template": source})
    assert check_job(job).companions["chat_template.jinja"] == template.encode()


@pytest.mark.parametrize(
    ("data", "owner"),
    [({}, "tok"), ({"tokenizer": "tok/tokenizer.json"}, "tok"), ({"chat_template": "own"}, "own")],
)
def test_named_templates_outlive_their_folder_in_the_run_and_its_export(folder, data, owner):
    for name, spare in ("tok", "rag"), ("own", "spare"):
        (named := write_tokenizer(folder / name) / "additional_chat_templates").mkdir()
        (folder / name / "chat_template.jinja").write_text(CHATML)
        for kind in ("tool_use", spare):
            (named / f"{kind}.jinja").write_text(f"{name} {kind}")
    wanted = load_tokenizer(str(folder / owner)).chat_template.sources
    write_chats(folder / "chats.jsonl", TWO_TURNS)
    data = {"train": "chats.jsonl", "tokenizer": "tok"} | data
    job = moe_job(folder, data=data, model={"vocab_size": 300})
    run = run_holding(job, programs_of(job)[0].initial_model())
    for name in ("tok", "own"):
        shutil.rmtree(folder / name)
    assert len(wanted) == 3
    assert load_tokenizer(str(run.export(folder / "out"))).chat_template.sources == wanted


def test_a_chat_that_fits_is_never_cut_and_a_longer_one_is_counted(folder):
    tokenizer = write_tokenizer(folder / "tok")
    short, long = [user("q"), reply("a")], [user("q" * 70), reply("b" * 30)]  # 23 and 121 tokens
    write_chats(folder / "chats.jsonl", short, short, long)
    batch = first_batch(folder, 9, "eval", eval="chats.jsonl", tokenizer=tokenizer, seq_len=30)
    assert scored_texts(batch, tokenizer) == [
        *["a<|im_end|>"] * 2,
        "b" * 16,
        "b" * 14 + "<|im_end|>",
    ]
    assert batch["loss_mask"].any(1).all()
    [notice] = notices_of(folder, seq_len=30)
    assert re.search("1 of its 3 chats do not fit in data.seq_len = 30 .* needs 120", notice)
    assert notices_of(folder, seq_len=120) == []


@pytest.mark.parametrize(
    ("template", "pattern"),
    [
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), "leaves out 2 of its"),
        (NEXT_ROLE_ENDS_A_TURN, "no end-of-turn token after 2 of its replies"),
    ],
    ids=["message", "end of turn"],
)
def test_what_a_template_leaves_out_is_counted(folder, template, pattern):
    write_tokenizer(folder / "tok", template)
    write_chats(folder / "chats.jsonl", TWO_TURNS, TWO_TURNS)
    [notice] = notices_of(folder)
    assert pattern in notice


@pytest.mark.promise(4)
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([user("q"), {"role": "asistant", "content": "a"}], "message 2 has the unknown role 'asis"),
        ([{"role": "content", "content": "q"}, reply("a")], "unknown role 'content'"),
        ([user("q")], "no assistant reply"),
        ([], "no assistant reply"),
        ([user("q"), reply("a", weight=0)], "no assistant reply"),
        ([user("q"), reply("a", weight=0.5)], "message 2 has the weight 0.5"),
        ([user("q"), reply(None)], "content of message 2 is null or missing"),
        ([user(7), reply("a")], "content of message 1 is 7"),
        ([user([{"type": "image"}]), reply("a")], "content of message 1 .* where text belongs"),
        ([user("\ud800"), reply("a")], "not valid Unicode"),
        ([{"who": "human", "value": "q"}], r"message 1 has no role, only \['who', 'value'\]"),
        (["q", "a"], "message 1 is 'q'"),
        ([user("q"), reply("a", tool_calls="add")], "tool_calls of message 2"),
        ({"messages": None}, "'messages' is null"),
        ({"messages": "Hello"}, "'messages' is 'Hello'; write a list"),
        ({"messages": TWO_TURNS, "tools": "add"}, "'tools' is 'add'; write a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_chat_is_named_by_file_and_line(scored, folder, record, message):
    with pytest.raises(shoal.JobError, match=rf"chats\.jsonl, line 2: .*{message}"):
        scored(TWO_TURNS, record)
    assert not (folder / "run").exists()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "the tokenizer has no chat template; set data.chat_template"),
        ("\n{% for %}", "line 2 of the chat template is not valid Jinja"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses .*Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "refuses .*unsafe"),
        ("{{ messages.append(1) }}", "refuses .*unsafe"),
        ("Hello", "prints none of its replies"),
    ],
)
def test_a_missing_or_faulty_template_is_named(scored, template, message):
    with pytest.raises(shoal.JobError, match=rf"chats\.jsonl, line 1: .*{message}"):
        scored(TWO_TURNS, template=template)


def test_the_sample_has_whole_chats_to_train_on_and_to_hold_out(folder):
    tokenizer = write_tokenizer(folder / "tok")
    data = {"train": "sample:python-chats", "eval": 0.05, "tokenizer": tokenizer}
    train, held_out = (first_batch(folder, 1000, split, **data) for split in ("train", "eval"))
    replies = scored_texts(train, tokenizer) + scored_texts(held_out, tokenizer)
    assert f"{shlex.quote.__doc__}<|im_end|>" in replies
    assert all(text.endswith("<|im_end|>") for text in replies)
    assert len(held_out["inputs"]) > 10
    assert set(held_out["inputs"][:, 0]) == {257}  # <|im_start|>


@pytest.mark.long
@needs_smollm2
def test_smollm2_scores_the_tokens_that_transformers_does(folder):
    batch = first_batch(folder, train=SMOLLM2_CASE / "chat.jsonl", tokenizer=SMOLLM2)
    wanted = json.loads((SMOLLM2_CASE / "expected.json").read_text())["chat"]["tokens"]
    assert batch["loss_mask"].sum() == wanted


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", [pytest.param(SMOLLM2, marks=needs_smollm2), pytest.param(GRANITE, marks=needs_granite)]
)
def test_chats_have_the_tokens_and_masks_that_transformers_gives(folder, name):
    lines = (SMOLLM2_CASE / "chat.jsonl").read_text().splitlines()
    with_tools = {"messages": TWO_TURNS[1:], "tools": [CALL | {"about": "a < é"}]}
    file = write_chats(folder / "chats.jsonl", *map(json.loads, lines), with_tools)
    script = ROOT / "tests/support/chats_with_transformers.py"
    output = subprocess.check_output([ROOT / ".venv-torch/bin/python", script, name, file])
    wanted = json.loads(output)
    batch = first_batch(folder, tokenizer=name, seq_len=1000)
    length = len(wanted["ids"])
    assert batch["inputs"][batch["segment_ids"] > 0].tolist() == wanted["ids"]
    assert batch["loss_mask"][0, : length - 1].tolist() == wanted["scored"][1:]
    assert load_tokenizer(name).encode_chat(TWO_TURNS[1:2]) == wanted["prompt"]
