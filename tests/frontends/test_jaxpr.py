"""JAX functions, against JAX's own values and gradients."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import shardsat
from shardsat import InputError, Notice
from shardsat.runtime.evaluate import evaluate
from shardsat.step.training import training_program
from tests.support.plans import plan_of

pytestmark = pytest.mark.filterwarnings("error::shardsat.Notice")


@pytest.fixture(autouse=True)
def wide():
    with jax.enable_x64():
        yield


def transformer(params, ids, labels):
    @jax.checkpoint
    def block(x, layer):
        normed = jax.nn.standardize(x) * layer["scale"]
        query, key, value = jnp.unstack(jnp.einsum("bsd,dthw->tbshw", normed, layer["qkv"]))
        x = x + jnp.einsum(
            "bshw,hwd->bsd", jax.nn.dot_product_attention(query, key, value, is_causal=True), layer["out"]
        )
        return x + jax.jit(jax.nn.gelu)(x @ layer["up"]) @ layer["down"], x.mean()

    x, _ = lax.scan(block, params["table"][ids] + jnp.sin(np.arange(8.0)), params["layers"])
    logs = jax.nn.log_softmax(x @ params["table"].T)
    return -jnp.take_along_axis(logs, labels[..., None], axis=-1).mean()


def test_a_transformer_with_scanned_layers_unsharded_and_under_a_plan():
    rng = np.random.default_rng(0)
    shapes = {"scale": (8,), "qkv": (8, 3, 2, 4), "out": (2, 4, 8), "up": (8, 16), "down": (16, 8)}
    params = {
        "table": rng.normal(size=(12, 8)),
        "layers": {name: rng.normal(size=(2, *each)) / 3 for name, each in shapes.items()},
    }
    ids, labels = rng.integers(12, size=(2, 4, 6))
    graph = shardsat.from_jax(transformer, *jax.eval_shape(lambda *given: given, params, ids, labels))
    loss, grads = jax.jit(jax.value_and_grad(transformer))(params, ids, labels)

    def by_name(tree):
        return {"table": tree["table"]} | {f"layers.{name}": each for name, each in tree["layers"].items()}

    given = by_name(params) | {"ids": ids, "labels": labels}
    assert (set(graph.parameters), graph.inputs) == (set(by_name(params)), ["ids", "labels"])
    plan = plan_of(graph, "dp=2,tp=2", train=True, gap=0, time_limit=None)
    assert plan.status == "optimal" and plan.collectives
    for found in (evaluate(training_program(graph, "sgd"), given), shardsat.run(plan, given).outputs):
        assert found["output"] == pytest.approx(float(loss))
        for name, gradient in by_name(grads).items():  # JAX takes attention's softmax in 32 bits.
            np.testing.assert_allclose(found[f"{name}:grad"], gradient, atol=1e-6, err_msg=name)


FUNCTIONS = {
    "elementwise": lambda x, ids: [
        *(f(x) for f in (jax.nn.relu, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jnp.round, jnp.exp2, lax.erfc)),
        *(jax.nn.relu(x * 0), jax.nn.gelu(x, approximate=False), jnp.clip(x, -0.5, 0.5), x % 0.7, 2**x, x**3, 1 / x),
        *((ids - 3) // 2, (ids > 1) & ~(ids == 3), jax.nn.one_hot(ids, 5), lax.stop_gradient(x) * x),
    ],
    "shapes": lambda x, ids: [
        *(x.T, x[:, ::-2], x[1, 1:3], jnp.roll(x, 2, 1), jnp.tile(x, 2), jnp.repeat(x, 2, 1), jnp.triu(x), x.ravel()),
        *(*jnp.split(x, 2, -1), jnp.concatenate([x, x[:, :0], x], 1), jnp.stack([x, x], 1), jnp.pad(x, 1, "constant")),
    ],
    "reductions": lambda x, ids: [
        *(x.var(1), x.max((0, 2)), x.argmin(1), x.cumsum(2), jax.nn.logsumexp(x, 0), (x > 0).any(1), *lax.top_k(x, 2)),
        *(jnp.sort(x, 1), jnp.argsort(x), jnp.tensordot(x, x, ((0, 2), (0, 2))), x @ x.mT, jnp.outer(x[0, 0], x[1, 1])),
    ],
    "lookups": lambda x, ids: [
        *(x[:, ids], x[ids % 2, :, ids], x[:, -ids - 1, ids], jnp.take(x, ids + 2, 1, mode="clip")),
        *(jnp.take_along_axis(x, ids[..., None], 1), jax.vmap(lambda row, own: row[own])(x, ids)),
        *(x.at[:, ids[1]].add(x[:, :3]), x.at[1, ids[0]].set(2.0), lax.dynamic_slice(x, (0, ids[0, 2], 1), (2, 2, 3))),
        lax.dynamic_update_slice(x, x[:1, :2, :3] * 2, (1, ids[0, 0], 2)),
    ],
    "control": lambda x, ids: [
        *lax.scan(lambda total, row: (total * row + 1, total), 1.0 + x[0], x, reverse=True),
        *(lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), lax.switch(ids[1, 0], [jnp.sin, jnp.cos, jnp.tanh], x)),
        lax.fori_loop(0, 3, lambda step, y: y * x + step, x),
    ],
    "windows": lambda x, ids: [
        lax.conv_general_dilated(
            x[..., None], x[:, :2, None, :3], (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
        lax.reduce_window(x[..., None], -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "VALID"),
    ],
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_keep_their_values_and_gradients(kind):
    def with_total(x, ids):
        results = FUNCTIONS[kind](x, ids)
        return sum((each * jnp.cos(lax.stop_gradient(each) + 1)).sum() for each in results), results

    x, ids = np.random.default_rng(0).normal(size=(2, 4, 6)), np.array([[1, 0, 3], [2, 2, 1]])
    graph = shardsat.from_jax(with_total, x, ids)
    values = evaluate(training_program(graph, "sgd"), {"x": x, "ids": ids})
    results, gradient = jax.jit(jax.value_and_grad(with_total, has_aux=True))(x, ids)
    for name, result in zip(graph.returns, jax.tree.leaves(results), strict=True):
        np.testing.assert_allclose(values[name], result, atol=1e-9, err_msg=name)
    np.testing.assert_allclose(values["x:grad"], gradient, atol=1e-9)


def test_what_cannot_be_imported_is_said():
    x = np.ones((4, 4))
    with pytest.raises(InputError, match="depends on an array's values"):
        shardsat.from_jax(lambda x: x[x > 0], x)
    with pytest.warns(Notice, match=r"no sharding rule for cumprod \(1 op\)"):
        shardsat.from_jax(lambda x: jnp.cumprod(x, 1), x)
    straight_through = jax.custom_jvp(lambda x: jnp.round(x))
    straight_through.defjvps(lambda tangent, *_: tangent)
    with pytest.warns(Notice, match="derivative of its own"):
        shardsat.from_jax(straight_through, x)


def test_a_python_file_may_hold_a_jax_model_with_dropout(tmp_path):
    (tmp_path / "model.py").write_text(
        "import jax\n"
        "def apply(x, key, params):\n    return x @ params['w'] * jax.random.bernoulli(key, 0.9, (8, 2))\n"
        "def make():\n    return apply, (jax.numpy.ones((8, 4)), jax.random.key(0), {'w': jax.numpy.ones((4, 2))})\n"
    )
    with pytest.warns(Notice, match="do not follow JAX's keys"):
        graph = shardsat.load_model(f"{tmp_path}/model.py:make")
    assert (graph.parameters, graph.inputs) == (["w"], ["x", "key"])
    assert [node.attrs["keep"] for node in graph.nodes if node.op == "random_mask"] == [0.9]


def test_one_key_gives_one_mask_and_a_note_says_that_keys_are_not_followed():
    def twice(params, key):
        one, other = (jnp.where(jax.random.bernoulli(key, 0.5, (64,)), params, 0) for _ in range(2))
        return one - other, one

    with pytest.warns(Notice, match="do not follow JAX's keys"):
        graph = shardsat.from_jax(twice, np.ones(64, "f4"), jax.random.PRNGKey(0))
    values = evaluate(training_program(graph, "sgd"), {"params": np.ones(64), "key": np.zeros(2)})
    assert not values[graph.outputs[0]].any() and 0 < values[graph.outputs[1]].sum() < 64
