"""Stock Flax modules of three kinds, as trainers."""

import flax.linen as nn
import numpy as np
from flax import nnx

from shoal.kit.flax_trainer import FlaxTrainer


class Sequences(FlaxTrainer):
    def examples(self, data, split, indices):
        x = np.array([np.random.default_rng(i).normal(size=(6, 4)) for i in indices], np.float32)
        return {"x": x + 1, "y": x.mean(1)}

    def loss(self, module, batch):
        return ((module(batch["x"]).mean(1) - batch["y"]) ** 2).mean(-1)


class Convolutional(Sequences):
    def module(self, rngs):
        conv, norm = nnx.Conv(4, 8, 3, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        return nnx.Sequential(conv, norm, nnx.relu, nnx.Linear(8, 4, rngs=rngs))


class Recurrent(Sequences):
    def module(self, rngs):
        return nnx.Sequential(nnx.RNN(nnx.GRUCell(4, 8, rngs=rngs)), nnx.Linear(8, 4, rngs=rngs))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        attention = nn.MultiHeadAttention(2, qkv_features=8, dropout_rate=0.2)
        x += attention(nn.LayerNorm()(x), deterministic=not train)
        hidden = nn.Dropout(0.2, deterministic=not train)(nn.gelu(nn.Dense(8)(nn.LayerNorm()(x))))
        return x + nn.Dense(4)(hidden)


class LinenTransformer(Sequences):
    def module(self, rngs):
        wrapped = nnx.bridge.ToNNX(Encoder(), rngs=nnx.Rngs(rngs.params(), dropout=rngs.dropout()))
        return wrapped.lazy_init(np.zeros((1, 6, 4), np.float32), train=False)

    def loss(self, module, batch, training):
        return super().loss(lambda x: module(x, train=training), batch)


class NormedEncoder(nn.Module):
    train: bool = True

    @nn.compact
    def __call__(self, x):
        kernel_init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "fsdp"))
        x = nn.Dense(4, use_bias=False, kernel_init=kernel_init)(x)
        return nn.BatchNorm(use_running_average=not self.train)(x)


class LinenBatchNorm(Sequences):
    def module(self, rngs):
        return nnx.bridge.ToNNX(NormedEncoder(), rngs=rngs).lazy_init(np.zeros((1, 6, 4), "f"))

    def loss(self, module, batch):
        return super().loss(lambda x: module(x, mutable=["batch_stats"]), batch)
