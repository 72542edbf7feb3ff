"""`shoal preview`: what a job's data holds, and the first examples as the model will see them."""

import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from shoal.checkpoint import commits
from shoal.data.cursors import examples_drawn
from shoal.data.mixture import parts_of
from shoal.data.prepare.source import FileSource
from shoal.data.sources import paths_of
from shoal.data.tokenizers import TextTokenizer
from shoal.data.types import HasCounts, Source
from shoal.driver.notices import advise
from shoal.driver.preflight import CheckedJob, blamed_on_trainer, check_job
from shoal.driver.stage_length import training_examples
from shoal.errors import JobError
from shoal.job.loading import JobOrPath, as_job
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.pretrained.pins import Pins
from shoal.rundir.directory import RunDirectory
from shoal.trainer import build_trainer

_MOST_EXAMPLES = 10_000
_COUNTS = ("documents", "tokens", "scored_tokens")


def preview(job: JobOrPath, stage: str | None = None, examples: int = 3) -> dict[str, Any]:
    """Returns what `shoal preview --json` prints. It writes nothing but the job's `data.cache`.

    Without `stage`, it has every stage's sources, and the first stage's examples.
    """
    job = as_job(job)
    names = [each.name for each in job.stages]
    if stage is not None and stage not in names:
        raise JobError(f"--stage {stage}: the job has no such stage; choose {' or '.join(names)}")
    if not 0 <= examples <= _MOST_EXAMPLES:
        raise JobError(f"--examples {examples}: give a number from 0 to {_MOST_EXAMPLES}")
    run = RunDirectory(job.run_dir)
    resumes = bool(commits.committed_steps(run.checkpoints))
    with Pins(*[run] * resumes, recheck=True):
        checked = check_job(job, with_weights=False, anew=not resumes, defer=True)
        for source in checked.sources.unprepared:
            if source.cache.location != str(run.token_cache):
                source.cache.publish()
            source.build()
        if checked.sources.unprepared:
            checked = check_job(job, with_weights=False, anew=not resumes)
        specs = [spec for spec in checked.specs if stage in (None, spec.name)]
        with blamed_on_trainer(job):
            return {
                "stage": specs[0].name,
                "sources": _sources(checked, specs),
                "examples": _examples(checked, specs[0], examples),
                "notices": [*checked.notices, *advise(checked.specs, 0)],
            }


def _sources(checked: CheckedJob, specs: list[StageSpec]) -> list[dict[str, Any]]:
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for spec in specs:
        drawn = examples_drawn(spec)
        for split, name, source in _named_sources(checked, spec):
            corpus = checked.sources.staging.corpus(source)
            counts = source.counts() if isinstance(source, HasCounts) else dict.fromkeys(_COUNTS)
            size = None if corpus is None else len(corpus)
            entry = {"name": name, "split": split, **counts, "examples": size, "epochs": None}
            entry = found.setdefault((split, source.fingerprint), entry)
            if corpus is not None and split == "train":
                epochs = drawn.pop(source.fingerprint, 0) / training_examples(corpus, spec.data)
                entry["epochs"] = (entry["epochs"] or 0) + epochs
    return sorted(found.values(), key=lambda entry: entry["split"] != "train")


def _named_sources(checked: CheckedJob, spec: StageSpec) -> Iterator[tuple[str, str, Source]]:
    for split, source in checked.sources.of(spec.data).items():
        given = spec.data.train if split == "train" else spec.data.eval_sets[split].eval
        names = [p if isinstance(p, str) else ", ".join(p) for p in paths_of(given or split)]
        for name, part in zip(itertools.cycle(names), parts_of(source)):
            yield split, name, part


def _examples(checked: CheckedJob, spec: StageSpec, count: int) -> list[dict[str, Any]]:
    sources = [source for split, _, source in _named_sources(checked, spec) if split == "train"]
    steps = range(spec.first_step, spec.last_step + 1)
    indices = itertools.chain.from_iterable(map(spec.example_indices, steps))
    if not (wanted := [*itertools.islice(indices, count)]):
        return []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := RunDirectory(scratch).data).mkdir(parents=True)
        for source in {s.fingerprint: s for s in sources if not isinstance(s, FileSource)}.values():
            (folder / source.fingerprint).symlink_to(checked.sources.staging.prepared(source))
        layout = Layout.of(spec, checked.job.cluster, spec.cluster.slices.min)
        stage = build_trainer(checked.job).stage(
            spec.model_copy(update={"data_root": folder}), layout
        )
        batch = stage.examples("train", np.array(wanted))
        columns = [np.asarray(array).tolist() for array in batch.values()]
    found = [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    tokenizers = (source.decoder for source in sources if isinstance(source, FileSource))
    if {"inputs", "targets", "loss_mask", "segment_ids"} <= batch.keys():
        tokenizer = next(filter(None, tokenizers), None)
        return [example | {"documents": _documents(example, tokenizer)} for example in found]
    return found


def _documents(example: dict[str, Any], tokenizer: TextTokenizer | None) -> list[Any]:
    """Returns each document of a packed sequence as runs of text, which are scored or not."""
    ids = [*example["inputs"], example["targets"][-1]]
    scored, segments = [False, *example["loss_mask"]], example["segment_ids"]
    segments = [*segments, segments[-1] * scored[-1]]
    documents: dict[int, list[dict[str, Any]]] = {}
    runs = itertools.groupby(range(len(ids)), lambda n: (segments[n], scored[n]))
    for (segment, is_scored), (first, *rest) in runs:
        if segment:
            start, stop = segments.index(segment), first + 1 + len(rest)
            before, through = (_decoded(ids[start:end], tokenizer) for end in (first, stop))
            text = through[len(before.rstrip("\ufffd")) :].rstrip("\ufffd")  # whole characters
            documents.setdefault(segment, []).append({"text": text, "scored": is_scored})
    return [*documents.values()]


def _decoded(ids: list[int], tokenizer: TextTokenizer | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.spell_out(ids)
