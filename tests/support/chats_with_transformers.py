"""`chats_with_transformers.py TOKENIZER FILE` prints the chats' joined ids and loss mask."""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


def ids_of(messages, prompt, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, **variables)[
        "input_ids"
    ]


ids, scored = [], set()
for record in map(json.loads, Path(sys.argv[2]).read_text().splitlines()):
    messages = record.pop("messages")
    whole = ids_of(messages, False, **record)
    for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        start = len(ids_of(messages[:turn], True, **record))
        end = whole.index(tokenizer.eos_token_id, start)
        scored.update(range(len(ids) + start, len(ids) + end + 1))
    ids += whole
prompt = ids_of([{"role": "user", "content": "q1"}], True)
print(json.dumps({"ids": ids, "scored": [n in scored for n in range(len(ids))], "prompt": prompt}))
