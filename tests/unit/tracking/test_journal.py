import threading

from support.journals import notices, write_notices


def test_a_long_journal_has_few_files_and_a_follower_misses_nothing(tmp_path):
    writer = threading.Thread(target=write_notices, args=(tmp_path, range(1500)))
    writer.start()
    followed = []
    while writer.is_alive():
        followed += notices(tmp_path, len(followed))
    followed += notices(tmp_path, len(followed))
    assert followed == notices(tmp_path) == [str(n) for n in range(1500)]
    assert len(list(tmp_path.iterdir())) < 64


def test_files_torn_by_a_crash_cost_only_what_they_alone_held(tmp_path):
    write_notices(tmp_path, "abc")
    max(tmp_path.iterdir()).write_text('[[3,1.5,{"ki')
    (tmp_path / f"{1:010}-{3:010}.json").write_text("[[1,")  # a merge
    assert notices(tmp_path) == ["a", "b"]
    write_notices(tmp_path, "d")
    assert notices(tmp_path) == ["a", "b", "d"]
