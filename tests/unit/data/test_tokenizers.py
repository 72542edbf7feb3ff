import pytest

from shoal.data.tokenizers import load_tokenizer
from support.chats import CHATML, user, write_tokenizer

START = 261


@pytest.mark.parametrize("kind", ["bytes", "hub"])
def test_a_stream_yields_whole_characters_and_no_special_token(tmp_path, kind):
    tokenizer = load_tokenizer("bytes" if kind == "bytes" else str(write_tokenizer(tmp_path)))
    ids = [*"a二".encode(), 256, *"é".encode()]
    assert list(tokenizer.decode_stream(ids)) == ["a", "二", "é"]
    assert tokenizer.decode(ids) == "a二é"
    assert list(tokenizer.decode_stream("é".encode()[:1])) == ["\ufffd"]


def test_a_prompt_has_one_start_token_and_a_chat_only_its_templates(tmp_path):
    tokenizer = load_tokenizer(str(write_tokenizer(tmp_path)))
    assert tokenizer.encode_prompt("a") == tokenizer.encode_prompt("<s>a") == [START, *b"a"]
    assert tokenizer.encode_chat([user("q")]) == [257, *b"user\nq", 258, 10, 257, *b"assistant\n"]


def test_template_files_win_over_the_config_and_tools_choose_among_them(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    template = load_tokenizer(str(write_tokenizer(tmp_path, named))).chat_template
    assert (template.render([]), template.render([], tools=[{}])) == ("plain", "tools")
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    assert load_tokenizer(str(tmp_path)).chat_template.source() == CHATML
