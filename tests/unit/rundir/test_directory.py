from shoal.rundir.directory import RunDirectory
from support.journals import notices, write_notices


def test_moving_a_run_aside_keeps_it_whole_and_leaves_other_files(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    for text in ("first", "second"):
        directory.create()
        (directory.root / "job.yaml").touch()
        write_notices(directory.journal, [text])
        assert notices(directory.move_aside() / "journal") == [text]
    assert [path.name for path in directory.root.iterdir()] == ["job.yaml"]
