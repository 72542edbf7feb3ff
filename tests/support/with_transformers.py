"""`with_transformers.py TEXT FOLDER...` prints what transformers makes of each exported folder."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def report(text, folder):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    with torch.no_grad():
        logits = model(torch.from_numpy(np.load(folder / "tokens.npy")).long()).logits
    found = {"loading": {key: list(names) for key, names in loading.items()}}
    if (folder / "tokenizer.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        found["ids"] = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    return found | {"logits": logits.tolist()}


print(json.dumps([report(sys.argv[1], Path(folder)) for folder in sys.argv[2:]]))
