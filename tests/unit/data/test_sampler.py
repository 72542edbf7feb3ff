import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shoal.data.examples import TokenExamples
from shoal.driver.notices import advise
from shoal.driver.preflight import check_job
from support.examples import read, specs_of
from support.jobs import moe_job

SPLITS = ("train", "eval")


def numbered_rows(folder, count):
    np.save(folder / "rows.npy", np.arange(count).repeat(5).reshape(count, 5))
    return "rows.npy"


def firsts(batch):
    return [row[0] for row in batch["inputs"]]


def test_each_epoch_is_a_new_order_that_depends_on_the_seed_alone(folder):
    train = numbered_rows(folder, 50)
    order = firsts(read(folder, range(100), train=train, shuffle=True))
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] != order[50:]
    assert firsts(read(folder, [73, 4], train=train, shuffle=True)) == [order[73], order[4]]
    assert firsts(read(folder, range(100), train=train, shuffle=True, seed=1)) != order


def test_the_order_of_a_seed_never_changes(folder):
    """A resumed run must get the batches that it would have got under any earlier Grain."""
    order = firsts(read(folder, range(10), train=numbered_rows(folder, 10), shuffle=True))
    assert order == [0, 4, 6, 7, 8, 3, 1, 9, 5, 2]


def test_held_out_rows_are_never_trained_on_and_never_repeated(folder):
    data = {"train": numbered_rows(folder, 10), "eval": 0.2}
    trained, held_out = (firsts(read(folder, range(10), split, **data)) for split in SPLITS)
    assert [number // 5 for number in held_out] == [0, 1]
    assert trained == [*(rest := sorted({*range(10)} - {*held_out})), *rest[:2]]
    assert firsts(read(folder, range(5), limit=3, **data)) == [*rest[:3], *rest[:2]]
    assert firsts(read(folder, range(10), "eval", tokenization_version=1, **data)) == [8, 9]


@pytest.mark.parametrize("form", ["a.jsonl", "a.bin"])
def test_a_held_out_fraction_is_whole_documents_from_all_over_the_corpus(folder, form):
    texts = [f"{number:04}{'x' * (number % 7)}" for number in range(2000)]
    (folder / "a.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    np.array([n for text in texts for n in (*text.encode(), 256)], "<u2").tofile("a.bin")

    def documents(split):
        batch = read(folder, [0], split, train=form, eval=0.05, seq_len=20_000)
        ids = np.array(batch["inputs"][0])[np.array(batch["segment_ids"][0]) > 0]
        return "".join(map(chr, ids)).rstrip(chr(256)).split(chr(256))

    trained, held_out = map(documents, SPLITS)
    assert sorted(trained + held_out) == texts
    assert np.histogram([int(text[:4]) for text in held_out], 4, (0, 2000))[0].tolist() == (
        pytest.approx([25] * 4, abs=2)
    )


def test_held_out_text_and_training_text_share_no_target_and_lose_none(folder):
    np.save(folder / "ids.npy", np.arange(103))

    def targets(split):
        batch = read(folder, range(40), split, train="ids.npy", eval=0.1)
        return set(np.array(batch["targets"])[np.array(batch["loss_mask"])])

    assert (targets("train"), targets("eval")) == (set(range(1, 93)), set(range(93, 103)))


def test_the_position_continues_while_the_source_stays_the_same(folder):
    (folder / "a.txt").write_text("a" * 500)
    (folder / "b.txt").write_text("b" * 500)
    stages = [
        {},
        {"data": {"batch_size": 2}},
        {"data": {"seq_len": 8}},
        {"data": {"train": "b.txt"}},
    ]
    specs = specs_of(folder, stages, train="a.txt")
    assert [(spec.first_step, spec.example_indices(spec.first_step)) for spec in specs] == [
        (1, range(4)),
        (4, range(12, 14)),
        (7, range(9, 13)),
        (10, range(4)),
    ]


def test_a_mixture_keeps_its_weights_and_each_source_its_own_epochs_and_held_out_end_in_version_1(
    folder,
):
    np.save(folder / "a.npy", np.arange(10).repeat(5).reshape(10, 5))
    np.save(folder / "b.npy", np.arange(100, 105).repeat(5).reshape(5, 5))
    data = {"train": [{"path": "a.npy", "weight": 3}, {"path": "b.npy"}], "eval": 0.2}
    data["tokenization_version"] = 1
    drawn = firsts(read(folder, range(32), shuffle=True, **data))
    a, b = [n for n in drawn if n < 100], [n for n in drawn if n >= 100]
    assert [sorted(a[start : start + 8]) for start in (0, 8, 16)] == [list(range(8))] * 3
    assert [sorted(b[:4]), sorted(b[4:])] == [[100, 101, 102, 103]] * 2
    even = data | {"train": [{"path": "a.npy"}, {"path": "b.npy"}]}
    assert firsts(read(folder, range(9), "eval", **even)) == [8, 104]  # until one runs out


def test_sources_are_prepared_once_and_keep_their_cursors_when_the_weights_change(folder):
    np.save(folder / "a.npy", np.arange(50).repeat(5).reshape(50, 5))
    np.save(folder / "b.npy", np.arange(100, 150).repeat(5).reshape(50, 5))
    a, b = {"path": "a.npy"}, {"path": "b.npy"}
    trains = [[a | {"weight": 3}, b], [b, a], [b, a], "b.npy"]
    drawn = []
    for spec in specs_of(folder, [{"data": {"train": train}} for train in trains], shuffle=True):
        indices = np.arange(12) + spec.first_example
        drawn += TokenExamples(spec, "train")(indices)["inputs"][:, 0].tolist()
    assert len(set(drawn)) == len(drawn) == 48
    assert [n for n in drawn if n < 100] == firsts(
        read(folder, range(21), train="a.npy", shuffle=True)
    )
    assert len(list(folder.glob("run/token-cache/v1/manifests/*"))) == 2


SIZES = (7, 12, 30)
MIXTURES = st.lists(
    st.tuples(st.sampled_from(range(3)), st.sampled_from([0.1, 1, 1.7, 3])), min_size=1, max_size=3
)
STAGES = st.lists(st.tuples(MIXTURES, st.integers(1, 5), st.integers(1, 6)), min_size=1, max_size=5)


@pytest.mark.promise(8)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(STAGES, st.booleans(), st.integers(0, 9), st.randoms())
def test_no_example_comes_twice_in_an_epoch(folder, stages, shuffle, seed, random):
    """Each step has another number of hosts, and each host is a new process that reads its part."""
    for source, size in enumerate(SIZES):
        if not (file := folder / f"{source}.npy").exists():
            np.save(file, (50 * source + np.arange(size)).repeat(5).reshape(size, 5))
    given_stages = [
        {"steps": steps, "data": {"train": [{"path": f"{n}.npy", "weight": w} for n, w in mixture]}}
        for mixture, steps, _ in stages
    ]
    for stage, (*_, batch_size) in zip(given_stages, stages, strict=True):
        stage["data"]["batch_size"] = batch_size
    drawn = []
    for spec in specs_of(folder, given_stages, seed, shuffle=shuffle):
        for step in range(spec.first_step, spec.last_step + 1):
            for part in np.array_split(spec.example_indices(step), random.randint(1, 3)):
                drawn += TokenExamples(spec, "train")(part)["inputs"][:, 0].tolist()
    assert len(drawn) == sum(steps * batch_size for _, steps, batch_size in stages)
    for source, size in enumerate(SIZES):
        own = iter([number for number in drawn if number // 50 == source])
        while epoch := list(itertools.islice(own, size)):
            assert len(set(epoch)) == len(epoch)


def test_a_stage_that_cuts_a_shuffled_source_anew_gets_a_notice(folder):
    (folder / "a.txt").write_text("a" * 500)
    stages = [{}, {"data": {"batch_size": 2}}, {"data": {"seq_len": 8}}]
    assert not [*advise(specs_of(folder, stages, train="a.txt"), 0)]
    [notice] = advise(specs_of(folder, stages, train="a.txt", shuffle=True), 0)
    assert "stage 2 has another data.seq_len than stage 1" in notice


def test_version_1_reads_a_file_of_any_unknown_name_as_text(folder):
    (folder / "book.idx").write_text("abcde")
    assert read(folder, [0], train="book.idx", tokenization_version=1)["inputs"] == [[*b"abcd"]]


def test_what_is_read_ahead_is_what_would_have_been_read(folder):
    [spec] = specs_of(folder, train=numbered_rows(folder, 50), shuffle=True)
    examples, indices = TokenExamples(spec, "train"), np.arange(45, 55)
    expected = examples(indices)["inputs"].tolist()
    examples.read_ahead(indices[3:])
    assert examples(indices)["inputs"].tolist() == expected


def test_a_mixtures_fingerprint_follows_its_shares(folder):
    def fingerprint(*weights):
        train = [{"path": "sample:random-tokens", "weight": weight} for weight in weights]
        return specs_of(folder, train=train)[0].fingerprints["train"]

    assert fingerprint(3, 1) == fingerprint(0.75, 0.25) != fingerprint(1, 3)


def test_skipped_batches_move_all_later_steps_on_through_the_stages(folder):
    stages = [{"name": name, "steps": 4} for name in "ab"]
    specs = check_job(moe_job(folder, stages=stages, skip_batches=[[3, 5], [7, 7]])).specs
    batches = [specs[step > 4].example_indices(step).start // 4 + 1 for step in range(1, 9)]
    assert batches == [1, 2, 6, 7, 8, 9, 11, 12]
