"""A trainer whose stored weights are missing the first time that a worker looks for them."""

from shoal.errors import MissingInput
from support.trainers import Toy


class Mounted(Toy):
    def stage(self, spec, layout):
        self._mount = spec.data_root.parents[2] / "mount"
        return super().stage(spec, layout)

    def weights_fingerprint(self):
        return None

    def load(self, abstract):
        if not self._mount.exists():
            self._mount.touch()
            raise MissingInput("the weights are not mounted yet")
        return {}
