"""Tries several learning rates on one cluster. Ray starts each run when it has room for it.

python examples/sweep.py JOB http://head:8265 /shared/runs/sweep
"""

import sys

import shoal

job_file, address, folder = sys.argv[1:]
runs = []
for lr in (1e-3, 3e-3, 1e-2):
    changes = {"name": f"lr-{lr}", "run_dir": f"{folder}/lr-{lr}", "stages.0.optimizer.lr": lr}
    runs.append(shoal.submit(shoal.load_job(job_file, changes), address))
for run in runs:
    run.wait()
print(shoal.compare(runs, f"{folder}/comparison.html"))
