"""What a trainer of your own can read from its `StageSpec`."""

from shoal.driver.preflight import check_job
from support.jobs import toy_job
from support.regression import Regression


class Greeting:
    def __init__(self, split):
        self.fingerprint = f"greeting-{split}"

    def prepare(self, folder, parallel_map):
        (folder / "greeting.txt").write_text(self.fingerprint)


class Greeter(Regression):
    def source(self, data, split):
        return Greeting(split)


def test_data_folder_is_where_the_splits_source_was_prepared(tmp_path):
    data = {"train": "a", "eval": "b"}
    checked = check_job(toy_job(tmp_path, trainer=f"{__name__}:Greeter", data=data))
    checked.prepare_data()
    [spec] = checked.specs
    for split in ("train", "eval"):
        assert (spec.data_folder(split) / "greeting.txt").read_text() == f"greeting-{split}"
