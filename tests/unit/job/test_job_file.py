import pytest

import shoal
from shoal.job.schema import StageConfig
from support.jobs import toy_job

JOB = """\
name: demo
data: {train: corpus.txt, seq_len: 10_000}
stages:
  - name: first
    steps: 2e3
    optimizer: {lr: 1e-3}
  - name: second
    steps: 010
    optimizer: {lr: 7.3E-6}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def load(text=JOB, *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return shoal.load_job(tmp_path / "job.yaml", overrides)

    return load


def test_numbers_are_numbers(load):
    first, second = load().stages
    assert (first.steps, first.optimizer.lr, first.data.seq_len) == (2000, 0.001, 10_000)
    assert (second.steps, second.optimizer.lr) == (10, 7.3e-6)
    assert type(first.steps) is int


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_ends_make_no_difference(load, encoding, newline):
    assert load(JOB.replace("\n", newline), encoding=encoding) == load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "name: again\n", "line 10: duplicate key name, first on line 1"),
        (JOB + "    steps: 3\n", "line 10: duplicate key steps, first on line 8"),
        (JOB.replace("    steps: 2e3", "\tsteps: 2e3"), "line 5: YAML does not allow a tab"),
        (JOB.replace("1e-3}", "1e-3"), "line 7: .* began on line 6"),
        (JOB + "seed: \x00\n", "line 10: remove the control character"),
        (JOB + "model: &m {inner: *m}\n", "line 10: this block contains itself"),
        (JOB + "extends: job.yaml\n", "extends goes in a circle"),
        (JOB + "extends: absent.yaml\n", "absent.yaml: no such job file"),
        ("", "a block of key: value pairs"),
        ("- a\n- list\n", "a block of key: value pairs"),
        ("name: no stages\n", "stages is missing"),
    ],
)
def test_a_broken_file_names_its_line(load, text, message):
    with pytest.raises(shoal.JobError, match=message):
        load(text)


def test_text_that_is_not_utf8_names_its_line(load):
    with pytest.raises(shoal.JobError, match="line 10: not UTF-8"):
        load(JOB + "# café\n", encoding="latin-1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.seqlen=3", "data.seqlen = 3: unknown key; did you mean seq_len?"),
        ("stages.0.optimizer.learning_rate=1", "Shoal calls it lr"),
        ("stages.1.steps=2.5", "stages.1.steps = 2.5: should be a valid integer"),
        ("stages.1.steps=true", "stages.1.steps = True: this key does not take true or false"),
        ("stages.1.name=first", "stages.1.name = 'first': an earlier stage has this name"),
        ("stages.2.steps=1", "no item 2; use a number from 0 to 1, or first, or second"),
        ("stages.0.optimizer.lr=nan", "should be a finite number"),
        ("stages.0.cluster.devices_per_host=2", "stages.0.cluster.devices_per_host = 2: unknown"),
        ("trainable_parameters_mask=*indexer*", "not a regular expression"),
        ("cluster.slices={min: 3, max: 2}", "cluster.slices.max = 2: should be at least min"),
        ("data.eval=1.5", "data.eval = 1.5: a held-out fraction lies between 0 and 1"),
        ("mesh.expert_axes=[pipeline]", "mesh.expert_axes.0 = 'pipeline': should be 'data'"),
        ("mesh.expert_axes=[]", "mesh.expert_axes = []: should name one axis or more"),
        ("tracking.trace_steps=[3, 2]", "tracking.trace_steps = [3, 2]: the first step should"),
        ("mesh=3", "mesh = 3: should be a block of key: value pairs"),
        ("name.first=x", "name is 'demo', which has no keys"),
        ("mesh.expert", "'mesh.expert' is not an override"),
    ],
)
def test_a_mistake_is_named_once_with_its_key_and_value(load, override, message):
    with pytest.raises(shoal.JobError) as caught:
        load(JOB, override)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_paths_follow_the_file_or_the_current_directory(load, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/base.yaml").write_text("seed: 5\nname: base\ndata: {eval: held.txt}\n")
    job = load(JOB + "extends: base/base.yaml\n", "stages.second.data.train=[a.txt, b/*.txt]")
    assert (job.name, job.seed) == ("demo", 5)
    assert job.data.eval == str(tmp_path / "base/held.txt")
    assert job.stages[0].data.train == str(tmp_path / "corpus.txt")
    assert job.stages[1].data.train == (str(tmp_path / "cwd/a.txt"), str(tmp_path / "cwd/b/*.txt"))
    assert job.run_dir == str(tmp_path / "cwd/runs/demo")


@pytest.mark.parametrize(
    "text", ["007", "1e3", "a: b #c", "*.txt", "[1]x", "no", "a=b", "👩\u200d🔧"]
)
def test_an_overrides_text_stays_text(load, tmp_path, text):
    job = load(JOB, f"run_dir={text}", f"name={text}")
    assert (job.name, job.run_dir) == (text, str(tmp_path / "cwd" / text))


def test_hub_ids_and_samples_are_not_paths(load):
    job = load(JOB, "model.pretrained=deepseek-ai/DeepSeek-V3.2", "data.train=sample:random-tokens")
    assert job.model["pretrained"] == "deepseek-ai/DeepSeek-V3.2"
    assert job.data.train == "sample:random-tokens"


def test_a_stage_inherits_from_the_top_and_never_from_the_stage_before(load):
    job = load(JOB, "optimizer.b2=0.5", "stages.0.optimizer.b1=0.1", "stages.0.data.seq_len=7")
    assert [(s.optimizer.b1, s.optimizer.b2, s.data.seq_len) for s in job.stages] == [
        (0.1, 0.5, 7),
        (0.9, 0.5, 10_000),
    ]


def test_an_override_that_every_stage_shadows_gets_a_warning(load):
    with pytest.warns(UserWarning, match=r"optimizer\.lr has no effect.* stages\.0\.optimizer\.lr"):
        load(JOB, "optimizer.lr=1")


@pytest.mark.parametrize("where", ["", "stages.0."])
def test_one_number_of_slices_can_be_widened(load, where):
    slices = (
        load(JOB + "cluster: {slices: 2}\n", f"{where}cluster.slices.max=4")
        .stages[0]
        .cluster.slices
    )
    assert (slices.min, slices.max) == (2, 4)


def test_a_job_built_in_python_equals_one_from_a_file_and_survives_json(load, tmp_path):
    job = shoal.Job(
        name="demo",
        data={"train": tmp_path / "corpus.txt", "seq_len": 10_000},
        stages=[
            StageConfig(name="first", steps=2000, optimizer={"lr": 1e-3}),
            {"name": "second", "steps": 10, "optimizer": {"lr": 7.3e-6}},
        ],
    )
    assert job.model_dump() == load().model_dump()
    assert shoal.Job.model_validate_json(job.model_dump_json()).model_dump() == job.model_dump()


def test_overrides_reach_the_stages_of_a_dumped_job(load):
    dumped = load(JOB, "stages.1.data.batch_size=3").model_dump_json()
    job = load(dumped, "data.batch_size=5", "cluster.slices=2")
    assert [(s.data.batch_size, s.cluster.slices.min) for s in job.stages] == [(5, 2), (3, 2)]


@pytest.mark.parametrize(
    ("given", "hosts", "devices"),
    [
        ({"type": "v5p", "topology": "4x4x8"}, 32, 4),
        ({"type": "v6e", "topology": "2x4"}, 1, 8),
        ({"type": "v6e", "topology": "2x4", "hosts_per_slice": 2}, 2, 4),
        ({"type": "v5e", "topology": "1x1"}, 1, 1),
    ],
)
def test_a_topology_sets_the_size_of_a_slice(tmp_path, given, hosts, devices):
    cluster = toy_job(tmp_path, cluster={"accelerator": "tpu"} | given).cluster
    assert (cluster.hosts_per_slice, cluster.devices_per_host) == (hosts, devices)
