"""The private API of Orbax that Shoal uses. `orbax_layout` relies on the layout of its files."""

import os
from typing import Any

import fsspec
import orbax.checkpoint as ocp
from orbax.checkpoint._src.handlers.composite_checkpoint_handler import CompositeOptions
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization import tensorstore_utils

from shoal.storage.bucket import TENSORSTORE_RETRIES
from shoal.storage.paths import as_path, kvstore

_stock_kvstore_spec = tensorstore_utils.build_kvstore_tspec


def default_array_metadata_store() -> Any:
    return array_metadata_store.Store()


def composite_handler(temporary_path_class: Any) -> ocp.CompositeCheckpointHandler:
    options = CompositeOptions(temporary_path_class=temporary_path_class)
    return ocp.CompositeCheckpointHandler(composite_options=options)


def enable_buckets() -> None:
    """By itself, Orbax knows only `gs://`."""
    for protocol in ("s3", "gs", "gcs"):  # other hosts write to the same folders
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    tensorstore_utils.build_kvstore_tspec = _kvstore_spec
    tensorstore_utils._BASE_TS_CONTEXT.update(TENSORSTORE_RETRIES)
    tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT.update(TENSORSTORE_RETRIES)


def _kvstore_spec(directory: str, *arguments: Any, **options: Any) -> Any:
    if not directory.startswith("s3://"):
        return _stock_kvstore_spec(directory, *arguments, **options)
    # What Orbax would do for Google's store, with the store exchanged. Without a backend named,
    # it would ask Google what kind of bucket has that name.
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
    spec = _stock_kvstore_spec("gs" + directory.removeprefix("s3"), *arguments, **options)
    base = spec["base"] if spec["driver"] == "ocdbt" else spec
    url = base if isinstance(base, str) else f"gs://{base['bucket']}/{base['path']}"
    on_s3 = kvstore(as_path("s3" + url.removeprefix("gs")))
    return spec | {"base": on_s3} if spec["driver"] == "ocdbt" else on_s3
