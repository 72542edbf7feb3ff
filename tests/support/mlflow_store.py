"""Reads back what a run left in MLflow."""

from pathlib import Path

from mlflow import MlflowClient


class Tracked:
    def __init__(self, job, uri=None):
        self.client = MlflowClient(uri or f"sqlite:///{Path(job.run_dir).parent}/mlflow.db")
        experiment = self.client.get_experiment_by_name(job.tracking.experiment)
        runs = self.client.search_runs([experiment.experiment_id])
        [self.parent] = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
        nested = [run for run in runs if run is not self.parent]
        assert {run.data.tags["mlflow.parentRunId"] for run in nested} <= {self.parent.info.run_id}
        self.stages = {run.info.run_name: run for run in nested}
        assert len(self.stages) == len(nested)

    def points(self, key, stage=None):
        run = self.stages[stage] if stage else self.parent
        return sorted(
            (p.step, p.value) for p in self.client.get_metric_history(run.info.run_id, key)
        )
