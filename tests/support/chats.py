"""Small chats, a tokenizer with the special tokens of several families, and what gets scored."""

import json

import numpy as np
import tokenizers

from shoal.data.examples import TokenExamples
from shoal.data.tokenizers import ByteTokenizer, load_tokenizer
from support.examples import specs_of

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|call|>", "<|done|>", "<s>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def write_chats(path, *records):
    lines = (json.dumps({"messages": r} if isinstance(r, list) else r) for r in records)
    path.write_text("\n".join(lines) + "\n")
    return path


def write_tokenizer(folder, template=CHATML, eos_token="<|im_end|>"):
    """Each byte is a token, 256 is <|endoftext|>, and `SPECIAL` follow. It adds <s> to a text."""
    made = tokenizers.Tokenizer.from_str(ByteTokenizer().backend.to_str())
    made.add_special_tokens(SPECIAL)
    start = ("<s>", made.token_to_id("<s>"))
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [start])
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": eos_token, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def scored_texts(batch, tokenizer):
    """Decodes each unbroken run of targets that carry loss."""
    backend, runs = load_tokenizer(str(tokenizer)).backend, []
    for targets, mask in zip(batch["targets"], batch["loss_mask"], strict=True):
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        runs += [targets[start:stop].tolist() for start, stop in edges.reshape(-1, 2)]
    return [backend.decode(ids, skip_special_tokens=False) for ids in runs]


def first_batch(folder, size=1, split="train", **data):
    data = {"train": folder / "chats.jsonl", "seq_len": 400} | data
    [spec] = specs_of(folder, model={"vocab_size": 50_000}, **data)
    return TokenExamples(spec, split)(np.arange(size))
