"""`mtp_with_transformers.py FOLDER` computes an export's losses and their gradients.

FOLDER has `documents.json`, and gets `losses.json` and `gradients.npz`, by checkpoint name.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

folder = Path(sys.argv[1])
given = json.loads((folder / "documents.json").read_text())
options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": "float32"}
model = AutoModelForCausalLM.from_pretrained(folder, **options)
depth, modules = model.config.num_hidden_layers, model.config.num_mtp_layers
# transformers knows only the layer numbers of the published models.
model._keys_to_ignore_on_load_unexpected = [
    rf"model\.layers\.{depth + k}\." for k in range(modules)
]
mtp = MtpModel.from_pretrained(model)

nll, z = [[] for _ in range(1 + modules)], []
for document in map(torch.tensor, given["documents"]):
    hidden = model.model(document[None, :-1]).last_hidden_state
    logits = model.lm_head(hidden)[0]
    nll[0].append(cross_entropy(logits, document[1:], reduction="none"))
    z.append(logits.logsumexp(-1) ** 2)
    for k in range(1, min(1 + modules, len(document) - 1)):
        positions, tokens = torch.arange(k, len(document) - 1)[None], document[None, k:-1]
        hidden = mtp.forward_layer(k - 1, hidden[:, :-1], positions, None, input_ids=tokens)
        nll[k].append(
            cross_entropy(mtp.shared_head(hidden)[0], document[k + 1 :], reduction="none")
        )

lm, *ahead = (torch.cat(parts).mean() for parts in nll)
losses = {"lm": lm, "mtp": sum(ahead) / modules, "z": torch.cat(z).mean()}
sum(given["weights"][term] * loss for term, loss in losses.items()).backward()

named = dict(model.named_parameters())
for name, weight in mtp.layers.named_parameters():
    k, rest = name.replace("mtp_block.", "").replace("post_norm", "shared_head.norm").split(".", 1)
    named[f"model.layers.{depth + int(k)}.{rest}"] = weight
gradients = {}
for name, weight in named.items():
    layer, fused, kind = name.partition(".experts.")
    if fused:
        parts = ("gate", "up") if kind == "gate_up_proj" else ("down",)
        for expert, matrix in enumerate(weight.grad):
            for part, piece in zip(parts, matrix.chunk(len(parts)), strict=True):
                gradients[f"{layer}.experts.{expert}.{part}_proj.weight"] = piece
    else:
        gradients[name] = weight.grad
np.savez(folder / "gradients.npz", **{name: g.numpy() for name, g in gradients.items()})
(folder / "losses.json").write_text(json.dumps({t: loss.item() for t, loss in losses.items()}))
