"""What release 0.1.0 made public still imports, by the same paths and with the same names.

The names are written out so that no rename can take this file along. Add to it; never remove.
"""

import dataclasses
import importlib
import importlib.metadata
import subprocess
import sys
import tomllib

import pytest

import shoal
from support.jobs import ROOT

NAMES = {
    "shoal": "Job JobError Run RunFailed ShoalError check_trainer load_job plan run submit",
    "shoal.kit.flax_trainer": "FlaxTrainer Data Section",
    "shoal.kit.gradient_stage": "GradientStage",
    "shoal.kit.parameters": "Trained",
    "shoal.job.section": "Section",
    "shoal.job.spec": "StageSpec Split",
    "shoal.job.data": "Data",
    "shoal.layout": "Layout",
    "shoal.mesh_check": "Division",
    "shoal.stored_model": "StoredModel",
    "shoal.data.mixture": "Mixture",
    "shoal.cli": "main",
    "shoal.trainer": """
        Model Carry Batch Metrics Spread BUILT_IN StepBytes
        Stage Refills CountsTokens CountsFlops EstimatesMemory
        Trainer Source ReadsData HasBlankExamples CountsParameters HasIdleParameters
        LoadsWeights ChecksWeights LimitsMesh Exports
        find_trainer count_parameters parse_config build_trainer
    """,
    "shoal.tracking.events": "Event RunState IncidentCategory ENDED",
    "shoal_trainers.embedding": """
        MUTABLE SGD Adagrad Bag Feature PipelineState PipelinedSparseCoreEmbed RowwiseAdam
        SparseCoreEmbed Table TableState
    """,
    "shoal_trainers.moe.trainer": "MoeTrainer",
    "shoal_trainers.embedding.trainer": "EmbeddingTrainer",
}
PROTOCOLS = {
    "Stage": "lookahead trainable_parameters examples begin step finish evaluate summarise",
    "Trainer": "Config init partition stage",
    "Source": "fingerprint prepare",
}
# The platform finds these by `isinstance`, so a member more would also lock a user's class out.
OPTIONAL_PROTOCOLS = {
    "Refills": "refill",
    "CountsTokens": "tokens_per_step",
    "CountsFlops": "flops_per_step",
    "EstimatesMemory": "honours step_bytes",
    "ReadsData": "source",
    "HasBlankExamples": "blank_example",
    "CountsParameters": "parameters",
    "HasIdleParameters": "active_parameters",
    "LoadsWeights": "weights_fingerprint load",
    "ChecksWeights": "check_weights",
    "LimitsMesh": "divisions",
    "Exports": "companions export",
}
EVENTS = {
    "Launched": "launch run_id job model weights stages restore_step",
    "StateChanged": "state detail",
    "HostsAssigned": "hosts",
    "StageStarted": "stage mesh parameters trainable_parameters memory geography",
    "Stepped": "step stage values",
    "Measured": "step stage values",
    "Tabulated": "step name rows",
    "Profiled": "stage text",
    "Committed": "step kept",
    "Incident": "number category cause step steps_lost downtime_s phases_s over",
    "Notice": "text",
}


def imported(module, name):
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("module", NAMES)
def test_a_public_module_has_its_names(module):
    found = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("package", ["shoal", "shoal_trainers.embedding"])
def test_a_star_import_brings_a_packages_names(package):
    assert set(NAMES[package].split()) <= set(imported(package, "__all__"))


def test_no_submodule_shadows_a_function_of_the_package():
    assert all(callable(getattr(shoal, name)) for name in NAMES["shoal"].split())


@pytest.mark.parametrize(("name", "members"), (PROTOCOLS | OPTIONAL_PROTOCOLS).items())
def test_a_protocol_has_its_members(name, members):
    protocol = imported("shoal.trainer", name)
    annotated = {key for base in protocol.__mro__ for key in getattr(base, "__annotations__", {})}
    assert set(members.split()) <= {*dir(protocol), *annotated}


@pytest.mark.parametrize(("name", "members"), OPTIONAL_PROTOCOLS.items())
def test_a_class_with_the_released_members_meets_an_optional_protocol(name, members):
    users_class = type("Mine", (), dict.fromkeys(members.split(), print))
    assert isinstance(users_class(), imported("shoal.trainer", name))


def test_step_bytes_has_its_fields():
    fields = imported("shoal.trainer", "StepBytes")._fields
    assert fields[:3] == ("gradients", "temporaries", "on_host")


@pytest.mark.parametrize(("name", "released"), EVENTS.items())
def test_an_event_has_its_fields_and_any_later_one_has_a_default(name, released):
    event, released = imported("shoal.tracking.events", name), released.split()
    fields = dataclasses.fields(event)
    assert (event.__name__, [field.name for field in fields[: len(released)]]) == (name, released)
    assert issubclass(event, imported("shoal.tracking.events", "Event"))
    for later in fields[len(released) :]:
        assert (later.default, later.default_factory) != (dataclasses.MISSING,) * 2


@pytest.mark.parametrize(
    ("short", "path"),
    [
        ("moe", "shoal_trainers.moe.trainer:MoeTrainer"),
        ("embedding", "shoal_trainers.embedding.trainer:EmbeddingTrainer"),
    ],
)
def test_a_built_in_trainer_is_found_by_its_name_and_by_its_path(short, path):
    find_trainer = imported("shoal.trainer", "find_trainer")
    assert find_trainer(short) is find_trainer(path) is imported(*path.split(":"))


def test_an_install_gets_the_command():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["shoal"] == "shoal.cli:main"
    assert callable(importlib.metadata.EntryPoint("shoal", scripts["shoal"], "").load())


def test_the_package_runs_as_the_command():
    command = [sys.executable, "-m", "shoal", "--help"]
    assert "Usage: shoal" in subprocess.check_output(command, text=True)
