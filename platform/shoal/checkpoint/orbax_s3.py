"""Lets Orbax write to a bucket. By itself it knows only `gs://`, and renames folders elsewhere."""

from typing import Any

import fsspec
import orbax.checkpoint as ocp
from orbax.checkpoint._src.serialization import tensorstore_utils

from shoal.storage.paths import as_path, kvstore

_for_any_but_s3 = tensorstore_utils.build_kvstore_tspec


def use_buckets() -> Any:
    """Returns the kind of temporary path that needs no rename."""
    for protocol in ("s3", "gs", "gcs"):  # other hosts write to the same folders
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    tensorstore_utils.build_kvstore_tspec = _kvstore_spec
    return ocp.path.atomicity.CommitFileTemporaryPath


def _kvstore_spec(directory: str, *arguments: Any, **options: Any) -> Any:
    if not directory.startswith("s3://"):
        return _for_any_but_s3(directory, *arguments, **options)
    # What Orbax would do for Google's store, with the store exchanged.
    spec = _for_any_but_s3("gs" + directory.removeprefix("s3"), *arguments, **options)
    base = spec["base"] if spec["driver"] == "ocdbt" else spec
    url = base if isinstance(base, str) else f"gs://{base['bucket']}/{base['path']}"
    on_s3 = kvstore(as_path("s3" + url.removeprefix("gs")))
    return spec | {"base": on_s3} if spec["driver"] == "ocdbt" else on_s3
