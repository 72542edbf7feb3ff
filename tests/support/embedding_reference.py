"""Embedding tables and a small click model as plain NumPy loops, in float64."""

from collections import defaultdict

import numpy as np


class PlainTable:
    def __init__(self, weight, optimizer):
        self.weight, self.optimizer, self.steps = np.array(weight, float), optimizer, 0
        self.accumulators = {
            "sgd": {},
            "adagrad": {"squares": np.full(weight.shape, 0.1)},
            "rowwise_adam": {"mu": np.zeros(weight.shape), "nu": np.zeros(len(weight))},
        }[optimizer]

    def lookup(self, ids, weights, combiner):
        found = np.zeros((*ids.shape[:-1], self.weight.shape[1]))
        for index, row, scale in entries(ids, weights, combiner):
            found[index] += scale * self.weight[row]
        return found

    def update(self, gradients, lr):
        self.steps += bool(gradients)
        state = self.accumulators
        for row, gradient in gradients.items():
            if self.optimizer == "adagrad":
                state["squares"][row] += gradient**2
                gradient = gradient / np.sqrt(state["squares"][row] + 1e-7)
            if self.optimizer == "rowwise_adam":
                state["mu"][row] = 0.9 * state["mu"][row] + 0.1 * gradient
                state["nu"][row] = 0.999 * state["nu"][row] + 0.001 * np.mean(gradient**2)
                rms = np.sqrt(state["nu"][row] / (1 - 0.999**self.steps))
                gradient = state["mu"][row] / (1 - 0.9**self.steps) / (rms + 1e-8)
            self.weight[row] -= lr * gradient


def entries(ids, weights, combiner):
    for index in np.ndindex(ids.shape[:-1]):
        bag = [(i, w) for i, w in zip(ids[index], weights[index], strict=True) if i >= 0 and w]
        own = np.array([weight for _, weight in bag], float)
        divisor = {"sum": 1, "mean": own.sum(), "sqrtn": np.sqrt(np.sum(own**2))}[combiner]
        yield from ((index, row, weight / divisor) for row, weight in bag)


class PlainEmbed:
    """`features` are (table, combiner) by name; a batch has (ids, weights) for each."""

    def __init__(self, tables, features, pipelined):
        self.tables, self.features, self.pipelined = tables, features, pipelined
        self.frozen = ()

    def train(self, batches, dense_step, rates):
        """Yields after each step. `dense_step(n, activations)` gives their gradients."""
        self._pending, ahead = {}, self._lookup(batches[0])
        for n, (batch, rate) in enumerate(zip(batches, rates, strict=True)):
            self.drain()
            activations = ahead if self.pipelined else self._lookup(batch)
            ahead = self._lookup(batches[n + 1]) if n + 1 < len(batches) else None
            self._pending, self._rate = self._by_row(batch, dense_step(n, activations)), rate
            rows = [row for table in self._pending.values() for row in table.values()]
            self.squared_norm = sum(np.sum(row**2) for row in rows)
            if not self.pipelined:
                self.drain()
            yield

    def drain(self):
        for name, gradients in self._pending.items():
            self.tables[name].update(gradients, self._rate)
        self._pending = {}

    def _lookup(self, batch):
        features = self.features.items()
        return {name: self.tables[t].lookup(*batch[name], how) for name, (t, how) in features}

    def _by_row(self, batch, gradients):
        sums = {name: defaultdict(float) for name in self.tables if name not in self.frozen}
        for name, (table, combiner) in self.features.items():
            for index, row, scale in entries(*batch[name], combiner) if table in sums else ():
                sums[table][row] += scale * gradients[name][index]
        return sums


class PlainLogistic:
    """One linear layer under a log loss, trained by Adam."""

    def __init__(self, kernel, bias):
        self.parameters = np.append(kernel, bias).astype(float)
        self.restart()

    def restart(self):
        self._mu = self._nu = self._steps = 0

    def step(self, x, labels, lr):
        """Returns the loss, the inputs' gradients, and the squared norm of its own gradient."""
        x = np.column_stack([x, np.ones(len(x))])
        probability = 1 / (1 + np.exp(-x @ self.parameters))
        error = (probability - labels) / len(x)
        by_input, gradient = np.outer(error, self.parameters[:-1]), error @ x
        self._steps += 1
        self._mu = 0.9 * self._mu + 0.1 * gradient
        self._nu = 0.95 * self._nu + 0.05 * gradient**2
        rms = np.sqrt(self._nu / (1 - 0.95**self._steps))
        self.parameters -= lr * self._mu / (1 - 0.9**self._steps) / (rms + 1e-8)
        loss = -np.mean(np.log(np.where(labels, probability, 1 - probability)))
        return loss, by_input, np.sum(gradient**2)
