"""Sparse embedding layers for Flax, and the `embedding` trainer that is built on them."""

from shoal_trainers.embedding.layers.embed import PipelinedSparseCoreEmbed, SparseCoreEmbed
from shoal_trainers.embedding.layers.features import Bag, Feature
from shoal_trainers.embedding.layers.optimizers import SGD, Adagrad, RowwiseAdam
from shoal_trainers.embedding.layers.state import MUTABLE, PipelineState, TableState
from shoal_trainers.embedding.layers.table import Table

__all__ = [
    "MUTABLE",
    "SGD",
    "Adagrad",
    "Bag",
    "Feature",
    "PipelineState",
    "PipelinedSparseCoreEmbed",
    "RowwiseAdam",
    "SparseCoreEmbed",
    "Table",
    "TableState",
]
