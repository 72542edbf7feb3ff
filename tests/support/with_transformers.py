"""`with_transformers.py TEXT FOLDER...` prints what transformers makes of each exported folder.

An adapter's folder is loaded by PEFT.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

OPTIONS = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": "float32"}


def load(folder):
    if (folder / "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM

        return AutoPeftModelForCausalLM.from_pretrained(folder, **OPTIONS), {}
    return AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **OPTIONS)


def report(text, folder):
    model, loading = load(folder)
    with torch.no_grad():
        logits = model(torch.from_numpy(np.load(folder / "tokens.npy")).long()).logits
    found = {"loading": {key: list(names) for key, names in loading.items()}}
    if (folder / "tokenizer.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        found["ids"] = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    return found | {"logits": logits.tolist()}


print(json.dumps([report(sys.argv[1], Path(folder)) for folder in sys.argv[2:]]))
