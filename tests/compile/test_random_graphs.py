"""Seeded graphs of fusible patterns, near misses, streams, variables and dynamic shapes."""

import random

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops

WIDTH = 8


class Maker:
    """Every value in its pool is `[batch, rows, WIDTH]`, and of moderate size."""

    def __init__(self, seed):
        self.random, self.rng, self.g = random.Random(seed), np.random.default_rng(seed), ar.Graph()
        self.pool = [self.g.input(name, ("batch", "rows", WIDTH), "float32") for name in "xy"]
        self.states = [self.g.variable(name, self.array(WIDTH)) for name in ("u", "v")]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(self.random.randint(3, 14)):
            with self.g.stream(self.random.choice([0, 0, 0, 1, 2])):
                self.pool.append(self.random.choice(steps)(self.pick(), self.pick()))
        for index, value in enumerate([self.pool[-1], *self.random.sample(self.pool, 2)]):
            self.g.output(str(index), value)

    def array(self, *shape):
        return self.rng.normal(0, 0.5, shape).astype("float32")

    def pick(self):
        return self.random.choice(self.pool[-4:])

    def vector(self):
        made = [self.array(WIDTH), self.array(1, 1, WIDTH), self.array(1), self.array(WIDTH)]
        return self.random.choice(made + self.states)

    def inner(self, value):
        """Now and then, something gets in the way of a fusion."""
        match self.random.randrange(14):
            case 0 if value.shape[-1] == WIDTH and value.ndim == 3:
                self.pool.append(ops.tanh(value))
            case 1:
                self.add_update(self.pick(), None)
            case 2:
                with self.g.stream(3):
                    return ops.copy(value)
        return value

    def add_update(self, x, _):
        ops.assign(self.random.choice(self.states), ops.tanh(x.mean((0, 1))))
        return x + self.random.choice(self.states)

    def add_norm(self, x, y):
        x = self.inner(x + y) if self.random.random() < 0.5 else x
        axis = self.random.choice([-1, -1, -1, 2, 1])
        if is_centered := self.random.random() < 0.5:
            x = self.inner(x - x.mean(axis, keepdims=True))
        variance = (x * x).mean(axis, keepdims=True) + 0.1
        x = x / ops.sqrt(variance) if self.random.random() < 0.5 else x * ops.rsqrt(variance)
        x = self.inner(self.inner(x) * self.vector())
        return x + self.vector() if is_centered else x

    def add_activation(self, x, y):
        match self.random.randrange(4):
            case 0:
                x = x * self.inner(ops.sigmoid(x))
            case 1:
                x = x * (1 + self.inner(ops.erf(x / self.random.choice([2**0.5, 1.5])))) * 0.5
            case 2:
                x = 0.5 * x * (1 + ops.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
            case 3:
                x = ops.relu(x)
        return self.inner(x) * ops.tanh(y) if self.random.random() < 0.5 else x

    def add_product(self, x, y):
        weight = self.g.constant(
            f"w{len(self.pool)}-{self.random.random()}", self.array(WIDTH, WIDTH)
        )
        weight = self.random.choice([weight, weight.T, (weight * 0.5).T])
        if self.random.random() < 0.3:
            rows = self.inner(x.reshape(-1, WIDTH) @ weight) + self.array(WIDTH)
            return ops.gelu(ops.reshape(rows, ops.shape(y)))
        x = self.inner(self.inner(x @ weight) + self.vector())
        return self.add_activation(x, y) if self.random.random() < 0.5 else x

    def add_attention(self, x, y):
        def heads(value, count):
            size = ops.shape(value)
            split = ops.reshape(value[..., : 4 * count], [size[0], size[1], count, 4])
            return self.inner(split.transpose(0, 2, 1, 3))

        shared = self.random.choice([1, 2])
        query, key, value = heads(x, 2), heads(y, shared), heads(self.pick(), shared)
        if self.random.random() < 0.5:
            turned = ops.concatenate([-query[..., 2:], query[..., :2]], -1)
            query = query * self.array(4) + turned * self.array(1, 4)
        scores = self.inner(query @ ops.swapaxes(key, -1, -2)) * 0.5
        at = ops.arange(ops.shape(x)[1])
        if self.random.random() < 0.5:
            scores = ops.where(at <= at[:, None], scores, self.random.choice([-np.inf, -1e9, -1.0]))
        if self.random.random() < 0.5:
            scores = scores + y[:, None, None, :, 0]
        mixed = self.inner(ops.softmax(scores, self.random.choice([-1, -1, -1, 2]))) @ value
        return ops.reshape(mixed.transpose(0, 2, 1, 3), ops.shape(x))

    def add_idle_work(self, x, y):
        ops.exp(y)
        both = ops.concatenate([x * 1, y], -1)
        start = self.random.choice([0, 3, WIDTH])
        part = both[..., start : start + WIDTH].transpose(1, 0, 2).transpose(1, 0, 2)
        return ops.sin(part) - ops.sin(x) * ops.broadcast_to(y[:1], ops.shape(x))

    def add_shape_arithmetic(self, x, y):
        batch, rows = ops.shape(x)[0], ops.shape(y)[1]
        cut = (rows + self.random.randint(-3, 3)) // self.random.randint(1, 3)
        return ops.concatenate([x[:, cut:], y[:, :cut]], 1) / (batch * rows).astype("float32")

    def add_selection(self, x, y):
        chosen = ops.compress(y[0, :, 0] > 0, x, 1)
        return x + ops.tanh(chosen.sum(1, keepdims=True))


@pytest.mark.parametrize(
    "seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str
)
def test_results_are_the_same_optimised_and_not(device, seeds):
    saved = 0
    for seed in seeds:
        maker = Maker(seed)
        runners = [ar.Runner(maker.g, device, optimize=x) for x in (False, True)]
        for shape in (2, 5, WIDTH), (1, 1, WIDTH), (2, 5, WIDTH), (3, 2, WIDTH):
            inputs = {name: maker.array(*shape) for name in "xy"}
            plain, optimised = (
                x(inputs) | {n: t.numpy() for n, t in x.variables.items()} for x in runners
            )
            for name, expected in plain.items():
                assert optimised[name].shape == expected.shape
                np.testing.assert_allclose(
                    optimised[name], expected, 2e-4, 2e-5, err_msg=f"seed {seed}"
                )
        saved += len(runners[0].setup(inputs).tasks) > len(runners[1].setup(inputs).tasks)
    assert saved > len(seeds) * 0.8


def test_dumps_compare_clean_and_replay_clean(device, tmp_path):
    for seed in range(1000, 1025):
        maker, paths = Maker(seed), [tmp_path / f"{seed}{name}" for name in "ab"]
        inputs = {name: maker.array(2, 5, WIDTH) for name in "xy"}
        for path, optimize in zip(paths, (False, True), strict=True):
            with ar.dump(path):
                ar.Runner(maker.g, device, optimize=optimize)(inputs)
        for result in ar.compare(*paths), ar.replay(paths[1]):
            assert result.status == 0, f"seed {seed}: {result.summary()}"
