"""Every number and list of a job has a limit, and a refusal names its key."""

import json
import random
import re
from typing import Literal, get_args, get_origin

import pytest
from pydantic import BaseModel

import shoal
from shoal.driver.preflight import check_job
from shoal.job.overrides import with_value
from shoal.job.schema import StageConfig
from shoal.trainer import find_trainer, parse_config
from shoal_trainers.embedding import config as embedding
from shoal_trainers.lm.families import FAMILIES
from shoal_trainers.lm.objective import Objective
from support.jobs import ROOT, TINY_LLAMA, moe_job

QUICKSTART = ROOT / "configs/quickstart.yaml"
JOB = {
    "name": "job",
    "optimizer": {"lr": 1},
    "start_from": {"run": "earlier"},
    "stages": [{"name": "only", "steps": 1}],
}
CLICKS = {
    "task": "clicks",
    "label": "clicked",
    "tables": [{"name": "users", "rows": 9}],
    "features": [{"column": "user", "table": "users"}],
}


def kinds_in(annotation):
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation) if get_origin(annotation) is not Literal else ():
        yield from kinds_in(argument)


def numeric_keys(section, prefix=""):
    """Yields each dotted key that takes numbers, and whether it takes them in a list."""
    for name, field in section.model_fields.items():
        kinds = set(kinds_in(field.annotation))
        if kinds & {int, float}:
            yield prefix + name, tuple in kinds and float not in kinds
            continue
        for inner in (k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)):
            if tuple not in kinds and inner is not StageConfig:
                yield from numeric_keys(inner, f"{prefix}{name}.{'0.' * (list in kinds)}")


def swept():
    yield pytest.param({}, [*numeric_keys(shoal.Job), *numeric_keys(StageConfig, "stages.0.")])
    yield pytest.param({}, [*numeric_keys(Objective, "objective.")])
    for name, family in FAMILIES.items():
        yield pytest.param(
            {"model": {"model_type": name}}, [*numeric_keys(family.config, "model.")], id=name
        )
    for model, kind in (({}, embedding.NextWordConfig), (CLICKS, embedding.ClicksConfig)):
        keys = [*numeric_keys(kind, "model."), *numeric_keys(embedding.Objective, "objective.")]
        yield pytest.param({"trainer": "embedding", "model": model}, keys, id=kind.__name__)


def refusal(tree):
    try:
        job = shoal.Job(**tree)
        parse_config(find_trainer(job.trainer), job, 0)
    except shoal.JobError as error:
        return str(error)
    return None


@pytest.mark.promise(4)
@pytest.mark.parametrize(("changes", "keys"), list(swept()))
def test_every_number_has_limits_and_a_refusal_names_its_key(changes, keys):
    draw = random.Random(0)
    assert keys
    assert refusal(JOB | changes) is None
    for key, is_list in keys:
        huge = [10 ** draw.randint(39, 300), draw.uniform(2, 9) * 10.0 ** draw.randint(39, 300)]
        for value in (*huge, -huge[0], float("inf"), -draw.randint(2, 99), 0):
            message = refusal(with_value(JOB | changes, key, [value] * 2 if is_list else value))
            is_signed = key.endswith(("pad_token_id", "padding_id", "offset")) and abs(value) < 100
            assert message or value == 0 or is_signed, (key, value)
            assert not message or key in message, (key, value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.hidden_size": 1e9}, "model.hidden_size = 1000000000.0: .* at most 1,048,576"),
        ({"data.seq_len": 1e30}, r"data.seq_len = 1e\+30: should be at most 16,777,216"),
        ({"optimizer.eps": 1e-60}, "optimizer.eps = 1e-60: should be at least 1e-37"),
        ({"data.seq_len": 1e6, "data.batch_size": 1e6}, "batch_size = 1000000 times data.seq_len"),
        (
            {"cluster.slices": 10_000, "cluster.hosts_per_slice": 10_000},
            "cluster.slices = 10000: with cluster.hosts_per_slice = 10000 .* at most 1,048,576",
        ),
        (
            {"model.num_hidden_layers": 1000, "model.n_routed_experts": 1000},
            "model.n_routed_experts = 1000: with model.num_hidden_layers = 1000 .* 262,144",
        ),
        (
            {"model.num_hidden_layers": 600, "model.mlp_layer_types": ["dense", "sparse"] * 300},
            "model.num_hidden_layers = 600: the layers form 600 runs",
        ),
        ({"stages": [{}] * 1001}, "stages has 1,001 entries; a job has at most 1,000"),
        ({"stages": [{}] * 1000, "data.train": ["a"] * 2000}, "data.train: .* 1,000,000 values"),
        ({"trainable_parameters_mask": ["a"] * 10_001}, "mask = .* at most 10,000 entries"),
        ({"trainable_parameters_mask": "a{99999999999}"}, "mask.0 = .* not a regular expression"),
        ({"skip_batches": [[0, 0]] * 500}, "and 980 more$"),
        ({"model" + ".a" * 2000: 1}, "model.a.a.a...: a job has at most 32 levels"),
        (["model.a=" + "[" * 2000], r"model.a = \[+...: a job has at most 32 levels"),
        (["seed=" + "9" * 5000], "seed = 9+...: a number has at most 400 digits"),
    ],
    ids=lambda given: given[:30] if isinstance(given, str) else "",
)
def test_a_job_past_a_limit_is_told_the_limit(overrides, message):
    with pytest.raises(shoal.JobError, match=message):
        check_job(shoal.load_job(QUICKSTART, overrides), with_data=False)


def test_a_job_built_in_python_may_not_contain_itself():
    model = {}
    model["inner"] = model
    with pytest.raises(shoal.JobError, match=r"model\.inner.* at most 32 levels"):
        shoal.Job(**JOB, model=model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            json.dumps(TINY_LLAMA | {"num_hidden_layers": 10**9}),
            "model.num_hidden_layers = 1000000000: .* 2,048 .from the config.json of model.pretr",
        ),
        ('{"a":' * 99 + "1" + "}" * 99, "model.pretrained.* at most 32 levels"),
        ("[" * 200_000, "model.pretrained.* nests too deeply"),
        (" " * (17 << 20), "model.pretrained.* at most 16 MiB"),
    ],
    ids=["number", "nesting", "recursion", "size"],
)
def test_a_pretrained_config_has_the_same_limits(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    job = moe_job(tmp_path).model_copy(update={"model": {"pretrained": str(tmp_path)}})
    with pytest.raises(shoal.JobError) as caught:
        check_job(job)
    assert re.search(message, str(caught.value))


def test_a_large_cluster_and_counts_that_mean_never_are_accepted():
    cluster = {"slices": {"min": 8, "max": 100}, "hosts_per_slice": 1000, "devices_per_host": 8}
    never = dict.fromkeys(["checkpoint.every_steps", "data.eval_batches", "data.limit"], 1e12)
    checked = check_job(shoal.load_job(QUICKSTART, never | {"cluster": cluster}), with_data=False)
    assert checked.job.checkpoint.every_steps == 10**12
