"""Preparing a corpus on a Ray cluster that loses a node, and then its coordinator."""

import contextlib
import json
import uuid

import numpy as np
import pytest

import shoal
from shoal.data.examples import open_corpus
from shoal.data.prepare.tokenizing import SMALLEST_TASK_BYTES
from shoal.errors import EXIT_STOPPED
from shoal.job.spec import StageSpec
from shoal.rundir.directory import RunDirectory
from shoal.tracking.history import History
from shoal.tracking.journal import read_journal
from support.examples import shards_in
from support.gated_tokenizer import FIRST_RECORD
from support.jobs import save, toy_job
from support.processes import NO_TRACKING, Running, metrics_of, shoal_command, training_values
from support.ray_nodes import RayCluster


def write_corpus(folder, files):
    """Returns its tokens. Each file is one task."""
    folder.mkdir()
    tokens = []
    for number in range(files):
        texts = [f"{FIRST_RECORD}{number}"]
        texts += [f"{number}.{n:03} " * 10_000 for n in range(SMALLEST_TASK_BYTES // 60_000 + 1)]
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{number}.jsonl").write_text("".join(lines))
        tokens += [np.append(np.frombuffer(text.encode(), "u1"), 256) for text in texts]
    return np.concatenate(tokens)


def stored_tokens(job):
    launch = History(read_journal(RunDirectory(job.run_dir).journal)).launch
    spec = StageSpec(**launch.stages[0])
    return open_corpus(spec, 1 << 30, 1 << 30, spec.draws["train"][0]).example(0).tokens


@pytest.mark.long
@pytest.mark.promise(1)
def test_finished_shards_outlast_a_node_a_coordinator_and_a_stop(tmp_path, nodes):
    def job_in(name):
        data = {"train": tmp_path / "corpus", "cache": cache, "seq_len": 8}
        stages = [{"name": "only", "steps": 2}]
        trainer = "support.gated_tokenizer:Gated"
        return toy_job(tmp_path / name, trainer=trainer, data=data, stages=stages)

    def permit(files):
        for _ in range(files):
            (permits / uuid.uuid4().hex).touch()

    def started():
        return [file.name.split() for file in (tmp_path / "started").iterdir()]

    def finished(files):
        return lambda _: len([*cache.glob("v1/inputs/*.json")]) == files

    expected, cache = write_corpus(tmp_path / "corpus", 5), tmp_path / "tokens"
    (permits := tmp_path / "permits").mkdir()
    (tmp_path / "started").mkdir()
    job, first, second = job_in("first"), nodes.add_node(), nodes.add_node()
    with Running(job, env=nodes.env) as running:
        running.until(lambda _: {node for _, node, _ in started()} == {first.id, second.id})
        permit(2)
        running.until(finished(2))
        running.until(lambda now: len(started()) == 4 and "40%" in now["detail"])
        second.kill()
        permit(1)
        running.until(finished(3))
        made = shards_in(cache)
    assert running.run.status()["state"] == "stopped"

    with Running(job, env=nodes.env) as running:
        running.until(lambda now: now["state"] == "starting" and "%" in now["detail"])
        assert "has stopped" in shoal_command("stop", job.run_dir).stdout
        assert "preparing data" in running.ends_with(EXIT_STOPPED)["detail"]

    permit(5)
    output = shoal_command("run", save(job), env=nodes.env).stdout
    assert f"{len(expected):,} tokens" in output
    assert np.array_equal(stored_tokens(job), expected)
    assert made.items() < shards_in(cache).items()
    assert len([*permits.iterdir()]) == 3  # so each file was tokenized once

    before, other = started(), job_in("second")
    assert "Preparing" not in shoal_command("run", save(other), env=nodes.env).stdout
    assert started() == before
    assert training_values(metrics_of(other)) == training_values(metrics_of(job))


@pytest.mark.extended
def test_tasks_go_on_when_only_smaller_nodes_are_left(tmp_path, nodes):
    expected = write_corpus(tmp_path / "corpus", 2)
    for name in ("permits", "started"):
        (tmp_path / name).mkdir()
    data = {"train": tmp_path / "corpus", "seq_len": 8}
    job = toy_job(tmp_path, trainer="support.gated_tokenizer:Gated", data=data)
    large = nodes.add_node(CPU=2)
    with Running(job, env=nodes.env) as running:
        running.until(lambda _: any((tmp_path / "started").iterdir()))
        large.kill()
        nodes.add_node(CPU=1)
        for name in "ab":
            (tmp_path / "permits" / name).touch()
        running.ends_with(0)
    assert np.array_equal(stored_tokens(job), expected)


@pytest.mark.extended
def test_files_that_other_nodes_cannot_see_are_read_on_the_coordinators(tmp_path):
    """Under /proc/self/cwd, each process sees the folder in which its node was started."""
    expected = write_corpus(tmp_path / "corpus", 5)
    data = {"train": "/proc/self/cwd/corpus", "seq_len": 8}
    job = toy_job(tmp_path, trainer="support.trainers:Summing", data=data)
    with contextlib.chdir(tmp_path), RayCluster(cpus=0, **NO_TRACKING) as cluster:
        with contextlib.chdir("/"):
            cluster.add_node()
        output = shoal_command("run", save(job), env=cluster.env).stdout
    assert output.count("only this node prepares data") == 1
    assert np.array_equal(stored_tokens(job), expected)


@pytest.mark.extended
def test_a_private_cluster_prepares_data_and_names_a_bad_record(tmp_path, monkeypatch):
    monkeypatch.setenv(*next(iter(NO_TRACKING.items())))
    expected = write_corpus(tmp_path / "corpus", 5)
    data = {"train": tmp_path / "corpus", "seq_len": 8}
    job = toy_job(tmp_path, trainer="support.trainers:Summing", data=data)
    with (tmp_path / "corpus/3.jsonl").open("a") as file:
        file.write("{oops\n")
    refused = shoal_command("run", save(job), check=False)
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert "3.jsonl, line 142: not JSON" in refused.stderr
    assert "line 142" in shoal.Run(job.run_dir).status()["detail"]
    assert "1 bad record" in shoal_command("run", save(job), "data.skip_bad_records=true").stdout
    assert np.array_equal(stored_tokens(job), expected)
