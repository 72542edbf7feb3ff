"""`peft_chat_loss.py ADAPTER CHATS` prints PEFT's loss on the assistant's turns."""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


def tokens_of(messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


losses = []
for line in Path(sys.argv[2]).read_text().splitlines():
    messages = json.loads(line)["messages"]
    tokens = tokens_of(messages)
    with torch.no_grad():
        log_probs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        first = len(tokens_of(messages[:turn], add_generation_prompt=True))
        last = tokens.index(tokenizer.eos_token_id, first)
        losses += [-log_probs[at - 1, tokens[at]].item() for at in range(first, last + 1)]
print(json.dumps({"tokens": len(losses), "loss/lm": sum(losses) / len(losses)}))
