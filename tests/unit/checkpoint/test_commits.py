from shoal.checkpoint import commits, orbax_layout


def commit(checkpoints, step):
    folder = checkpoints / str(step)
    for name in (
        "_METADATA",
        "model/ocdbt.process_0/d/a",
        "model/ocdbt.process_1/d/b",
        "carry/array_metadatas/process_1",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    commits.commit(checkpoints, step, [commits.record_checksums(folder, host) for host in range(2)])
    return folder


def test_every_flipped_bit_and_missing_file_is_found_by_some_host(tmp_path):
    folder = commit(tmp_path, 10)

    def damaged():
        return any(commits.find_file_damage(folder, share, 3) for share in range(3))

    for path in [path for path in folder.rglob("*") if path.is_file()]:
        intact = path.read_bytes()
        for offset in range(len(intact)):
            path.write_bytes(intact[:offset] + bytes([intact[offset] ^ 1]) + intact[offset + 1 :])
            assert damaged(), (path, offset)
        path.unlink()
        assert damaged()
        path.write_bytes(intact)
        assert not damaged()


def test_only_host_0_lists_more_than_its_own_files(tmp_path, monkeypatch):
    folder, listed = commit(tmp_path, 10), []
    monkeypatch.setattr(orbax_layout, "files_under", lambda folder: listed.append(folder) or {})
    commits.record_checksums(folder, 1)
    assert {path.name for path in listed} == {"ocdbt.process_1"}


def test_the_screen_of_a_large_checkpoint_stops_after_the_first_hosts(tmp_path, monkeypatch):
    folder = commit(tmp_path, 10)
    (folder / "model/ocdbt.process_1/d/b").unlink()
    monkeypatch.setattr(commits, "_SCREEN_HOSTS", 1)
    assert commits.screen(folder) == "model/ocdbt.process_1/d/b is missing"
    monkeypatch.setattr(commits, "_SCREEN_BYTES", 1)
    assert commits.screen(folder) is None


def test_pruning_spares_kept_steps_and_saves_under_way(tmp_path):
    for step in (5, 10, 15, 20):
        commit(tmp_path, step)
    for name in ("7.orbax-checkpoint-tmp", "25.orbax-checkpoint-tmp", "notes"):
        (tmp_path / name).mkdir()
    commits.delete(commits.withdraw(tmp_path, kept=[5, 15]))
    assert commits.committed_steps(tmp_path) == [5, 15]
    assert {p.name for p in tmp_path.iterdir()} == {
        "5",
        "15",
        "20",
        "25.orbax-checkpoint-tmp",
        "notes",
    }
