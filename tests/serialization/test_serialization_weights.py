import numpy as np
import pytest
from network_cells import FIT, FUNCTIONAL, LAYER, MLP, SEQUENTIAL, SUBCLASSED, agree

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("cell", [SEQUENTIAL, FUNCTIONAL, SUBCLASSED], ids=["sequential", "functional", "subclassed"])
def test_using_or_training_a_model_leaves_its_fingerprint_alone(tf_nb, cell):
    before = tf_nb.cell(cell + "policy(X)\nfingerprint(policy)")
    for use in (
        "policy(X[:1], training=True); tf.function(policy)(X); policy.summary()",
        FIT,
        "policy.evaluate(X, X[:, :2]); policy.set_weights(policy.get_weights())",
        "policy.save_weights('w.weights.h5'); policy.load_weights('w.weights.h5')",
        "tf.train.Checkpoint(model=policy).save('c')",
        "keras.Sequential([keras.Input((4,)), policy, keras.layers.Dense(1)])",
        "policy.compile('sgd', 'mse'); policy.train_on_batch(X, X[:, :2])",
    ):
        assert tf_nb.cell(f"{use}\nfingerprint(policy)") == before, use


@pytest.mark.parametrize(
    "change",
    [
        "norm.adapt(X * 3 + 1)",
        "other = keras.layers.Normalization(); other.adapt(X + 5); norm.set_weights(other.get_weights());"
        " norm.finalize_state()",
        "scale.temperature = 7",
        "SHIFT = 2.0",
        "dense.activation = keras.activations.sigmoid",
        "Scale.call = lambda self, x: x",
        "policy.add(keras.layers.Softmax())",
        "policy.pop()",
        "dense.enable_lora(2); dense.lora_kernel_b.assign(tf.ones((2, 2)))",
    ],
)
def test_a_change_to_a_layers_other_state_reaches_the_worker(tf_nb, change):
    tf_nb.cell(f"""{LAYER}
norm, scale, dense = keras.layers.Normalization(), Scale(2), keras.layers.Dense(2)
norm.adapt(X)
policy = keras.Sequential([keras.Input((4,)), norm, scale, dense, keras.layers.Rescaling(2)])""")
    tf_nb.watch()
    tf_nb.sync()
    before = agree(tf_nb)
    tf_nb.cell(f"{change}\nNone")
    assert tf_nb.sync().payload is not None
    assert not np.array_equal(agree(tf_nb), before)


def test_only_the_variables_that_changed_are_sent(tf_nb):
    tf_nb.cell(f"model, gain = {MLP}, 1\npolicy = lambda x: model(x) * gain")
    tf_nb.watch()
    assert len(tf_nb.sync().values) == 4
    tf_nb.cell("bias = model.layers[1].bias; bias.assign([1, 2])\nNone")
    assert [value.tolist() for value in tf_nb.sync().values.values()] == [[1, 2]]
    tf_nb.cell("gain = 2; bias.assign([3, 4])\nNone")
    assert [value.tolist() for value in tf_nb.sync().values.values()] == [[3, 4]]
    agree(tf_nb)


def test_a_snapshot_is_not_reached_by_later_training(tf_nb):
    update = tf_nb.cell("""
        policy = tf.Variable([1.0]); snapshot = Sender("policy").snapshot(policy)
        policy.assign_add([1.0])
        snapshot.since(None)
    """)
    assert update.values[0].tolist() == [1]


def test_two_hundred_updates_retrace_nothing_and_keep_memory_flat(tf_nb):
    tf_nb.cell("""
        w = tf.Variable(tf.zeros((4, 2**16)))
        @tf.function
        def policy(x): return tf.reduce_max(x @ w)
    """)
    tf_nb.watch()
    tf_nb.sync()
    tf_nb.worker("import psutil; first = policy")
    memory = []
    for _ in range(200):
        update = tf_nb.cell(
            "w.assign_add(tf.ones_like(w)); older, sent = sent, sender.snapshot(policy)\nsent.since(older)"
        )
        code = "assert not receiver.apply(update); policy(X)\npsutil.Process().memory_info().rss"
        memory.append(tf_nb.worker(code, update=update))
    agree(tf_nb)
    assert tf_nb.worker("receiver.value is first, first.experimental_get_tracing_count()") == (True, 1)
    assert memory[-1] - memory[20] < 20e6  # Keeping each update would take 180 MB.


def test_a_variable_that_a_class_reads_is_followed_after_the_class_was_sent_another_way(tf_nb):
    tf_nb.cell(
        "gain = tf.Variable(1.0)\nclass A:\n    def __call__(self, x): return x * gain\npolicy, other = A(), A()"
    )
    tf_nb.watch()
    tf_nb.sync()
    tf_nb.send("other")
    tf_nb.cell("gain.assign(5.0)\nNone")
    tf_nb.sync()
    agree(tf_nb)
    tf_nb.worker("Receiver(streams).apply(update)", update=tf_nb.cell("sent.since(None)"))
    tf_nb.cell("gain.assign(7.0)\nNone")
    tf_nb.sync()
    agree(tf_nb)


def test_a_cached_factory_that_holds_variables_is_never_stale(tf_nb):
    tf_nb.cell("""
        w, gain = tf.Variable(1.0), 1
        @functools.cache
        def build(): return tf.function(lambda x, w=w: x * w)
        def policy(x): return build()(x) * gain
    """)
    tf_nb.watch()
    for change in ("pass", "gain = 2", "w.assign(3.0)"):
        tf_nb.cell(f"{change}\nNone")
        tf_nb.sync()
        agree(tf_nb)


@pytest.mark.parametrize(
    "cell",
    [
        "g = tf.random.Generator.from_seed(0)\ndraw = tf.function(lambda: g.normal([8]))",
        "g = keras.random.SeedGenerator(0)\ndraw = lambda: keras.random.normal([8], seed=g)",
        "noise = keras.layers.GaussianNoise(1, seed=0)\ndraw = lambda: noise(tf.zeros(8), training=True)",
    ],
)
def test_tensorflow_generators_differ_by_seed_and_are_never_rewound(tf_nb, cell):
    tf_nb.cell(f"{cell}\ngain = 1\ndef policy(): return gain and tuple(draw().numpy().tolist())\npolicy()")
    runs = []
    for seed in (0, 1, 0):
        tf_nb.watch(seed)
        runs.append([])
        for change in ("policy()", "policy()", "gain += 1"):
            tf_nb.cell(change)
            tf_nb.sync()
            runs[-1].append(tf_nb.worker("policy()"))
    assert runs[0] == runs[2]
    assert len({*runs[0], *runs[1]}) == 6
