"""`muon_with_torch.py IN.npz OUT.npy` takes each of the `weights` through its `gradients`."""

import sys

import numpy as np
import torch

given = np.load(sys.argv[1])
weights = [torch.nn.Parameter(torch.tensor(matrix)) for matrix in given["weights"]]
optimizer = torch.optim.Muon(weights, float(given["lr"]), adjust_lr_fn="match_rms_adamw")
for gradients in given["gradients"]:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = torch.tensor(gradient)
    optimizer.step()
np.save(sys.argv[2], torch.stack(weights).detach().numpy())
