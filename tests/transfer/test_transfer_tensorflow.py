"""Each cell defines `policy`, a function of a batch, which the notebook has already called when it is sent."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow

MLP = "keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, 'tanh'), keras.layers.Dense(2)])"
LAYER = """
SHIFT = 0.5
class Scale(keras.layers.Layer):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature
    def build(self, shape): self.w = self.add_weight(shape=shape[-1:])
    def call(self, x): return x * self.w / self.temperature + SHIFT
"""
FIT = """
def loss(y, p): return keras.ops.mean((y - p) ** 2, axis=-1)
policy.compile("adam", loss, metrics=["mae"])
policy.fit(X, X[:, :2], epochs=2, validation_data=(X, X[:, :2]), verbose=0); policy.predict(X, verbose=0)
"""
SEQUENTIAL = f"""{LAYER}
policy = keras.Sequential([keras.Input((4,)), Scale(2), keras.layers.Lambda(lambda x: tf.sin(x) * SHIFT),
                           keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), keras.layers.Dense(2)])
policy.layers[0].temperature = 3
"""
FUNCTIONAL = f"""{LAYER}
x, shared = keras.Input((4,)), keras.layers.Dense(4, lambda x: x * SHIFT, kernel_regularizer="l2")
h = shared(Scale(2)(shared(x))) + keras.ops.tanh(x)[:, ::-1] * 2
policy = keras.Model(x, {MLP}(h))
"""
SUBCLASSED = f"""{LAYER}
class Net(keras.Model):
    def __init__(self, sizes):
        super().__init__()
        self.hidden = [keras.layers.Dense(n, "relu") for n in sizes]
        self.heads = {{"mean": keras.layers.Dense(2), "scale": Scale(2)}}
        self.pair = (keras.layers.Dense(2), 3)
        self.log_std = tf.Variable(tf.zeros(2) + 0.1)
    def call(self, x):
        for layer in self.hidden: x = layer(x)
        return self.pair[0](self.heads["scale"](self.heads["mean"](x))) * self.pair[1] + self.log_std
policy = Net([8, 8])
"""
MODULE = """
import collections
Pair = collections.namedtuple("Pair", "a b")
class Net(tf.Module):
    def __init__(self):
        super().__init__()
        self.ws = [tf.Variable(tf.random.normal((4, 4))) for _ in range(2)]
        self.named, self.logs = {"b": tf.Variable(tf.ones(4))}, collections.defaultdict(list)
        self.pair, self.both = Pair(tf.Variable(2.0), 3.0), (tf.Variable(1.0), [tf.Variable(0.5)])
        self.late = None
    @tf.function
    @tf.Module.with_name_scope
    def __call__(self, x):
        if self.late is None: self.late = tf.Variable(tf.random.normal((4,)))
        for w in self.ws: x = x @ w
        return (x + self.named["b"] + self.late) * self.pair.a * self.both[0] * self.both[1][0]
policy = Net()
"""

CELLS = {
    "tf_function": """
        w, OFFSET = tf.Variable(tf.random.normal((4, 2))), tf.constant([1.0, 2.0])
        @tf.function(input_signature=[tf.TensorSpec((None, 4))])
        def policy(x):
            if tf.reduce_sum(x) > 0:  # AutoGraph needs the cell's source for this.
                x = x * 2
            for i in tf.range(2):
                x += 1
            return x @ w + OFFSET
        """,
    "tf_function_around_a_model": f"model = {MLP}\npolicy = tf.function(model, jit_compile=True)",
    "tf_function_of_a_lambda": f"model = {MLP}\npolicy = tf.function(lambda x: model(x) if x[0, 1] > 0 else x[:, :2])",
    "tf_function_method": f"""
        class Agent:
            def __init__(self): self.model, self.optimizer = {MLP}, keras.optimizers.Adam()
            @tf.function
            def act(self, x):
                if x[0, 1] > 0: x = -x
                return self.model(x)
            @tf.function
            def train(self, x):
                with tf.GradientTape() as tape: loss = tf.reduce_sum(self.model(x) ** 2)
                weights = self.model.trainable_variables
                self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        agent = Agent(); agent.train(X)
        policy = agent.act
        """,
    "tf_function_method_with_a_signature": """
        class Agent(tf.Module):
            def __init__(self): self.w = tf.Variable(2.0); self.twice = tf.function(self.once)
            def once(self, x): return x * self.w
            @tf.function(input_signature=[tf.TensorSpec((None, 4))])
            def act(self, x): return self.twice(x)
        agent = Agent(); policy = agent.act
        """,
    "tf_module": MODULE,
    "sequential": SEQUENTIAL,
    "sequential_fitted": SEQUENTIAL + FIT,
    "sequential_without_input": "policy = keras.Sequential([keras.layers.Dense(2)])",
    "functional": FUNCTIONAL,
    "functional_fitted": FUNCTIONAL + FIT,
    "subclassed": SUBCLASSED,
    "subclassed_fitted": SUBCLASSED + FIT,
    "predict": f"model = {MLP}\ndef policy(x): return model.predict(x, verbose=0) + model.predict_on_batch(x)",
    "traced_call": f"policy = {MLP}\npolicy.call = tf.function(policy.call)",
    "decorated_call": """
        class Net(keras.Model):
            def __init__(self): super().__init__(); self.d = keras.layers.Dense(2)
            def build(self, shape): self.d.build(shape)
            @tf.function
            def call(self, x): return self.d(x)
        policy = Net()
        """,
    "own_training_step": """
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.d, self.mean, self.history = keras.layers.Dense(2), keras.metrics.Mean(), [1.0]
                self.optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5))
            def call(self, x):
                self.add_loss(keras.ops.sum(x))
                return self.d(x) * self.history[0] * self.optimizer.learning_rate
        policy = Net()
        """,
    "recurrent_attention_and_convolution": """
        L, x = keras.layers, keras.Input((4,))
        h = L.Conv1D(3, 2)(L.Reshape((4, 1))(x))
        h = L.LayerNormalization()(L.MultiHeadAttention(2, 2)(h, h))
        policy = keras.Model(x, L.Concatenate()([L.GRU(2)(h), L.Bidirectional(L.LSTM(2))(h)]))
        """,
    "normalization": """
        norm = keras.layers.Normalization(); norm.adapt(X)
        policy = keras.Sequential([keras.Input((4,)), norm, keras.layers.Dense(2)])
        """,
    "tf_keras_and_from_imports": """
        from tensorflow.keras import layers, Model
        from tensorflow import keras as K
        import tensorflow.keras.backend as B, tensorflow.compat.v1 as v1
        w = keras.Variable(np.ones(4, "float32"))
        def policy(x):
            x = layers.ReLU()(K.activations.tanh(tf.keras.ops.abs(x * w)))
            return v1.math.exp(B.square(x)) * issubclass(Model, layers.Layer)
        """,
    "loaded_from_a_file": f"{MLP}.save('m.keras')\npolicy = keras.models.load_model('m.keras')",
    "mixed_precision": """
        policy = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, dtype="mixed_float16")])
        """,
    "deep": """
        x = h = keras.Input((4,))
        for _ in range(150): h = keras.layers.Activation("tanh")(h) + h * 0.1
        policy = keras.Model(x, keras.layers.Dense(2)(h))
        """,
    "tensors_of_all_kinds": """
        ragged, sparse = tf.ragged.constant([[1.0], [2.0, 3.0]]), tf.sparse.from_dense([0.0, 2.0])
        word, half, count = tf.Variable("abc"), tf.Variable(tf.ones(1, tf.bfloat16)), tf.Variable(3, dtype=tf.int64)
        words, dtype, shape = tf.constant(["a", "bc"]), tf.float32, tf.TensorShape([None, 4])
        def policy(x):
            parts = [ragged, tf.sparse.to_dense(sparse), tf.strings.length(word), half, count, tf.strings.length(words)]
            return tf.ensure_shape(x, shape) + sum(tf.cast(tf.reduce_sum(part), dtype) for part in parts)
        """,
    "custom_gradient_and_py_function": """
        @tf.custom_gradient
        def clip(x): return x * 2, lambda dy: dy
        @tf.function
        def policy(x): return clip(x) + tf.numpy_function(lambda a: np.sqrt(a), [x], tf.float32)
        """,
    "module_with_a_checkpoint": f"""
        class Agent(tf.Module):
            def __init__(self):
                self.model = {MLP}
                self.checkpoint = tf.train.Checkpoint(model=self.model)
                self.manager = tf.train.CheckpointManager(self.checkpoint, "checkpoints", 1)
            def __call__(self, x): return self.model(x)
        policy = Agent(); policy(X); status = policy.checkpoint.restore(policy.manager.save())
        """,
}


def agree(nb, expression="policy(X)"):
    here, there = (run(f"np.asarray({expression})") for run in (nb.cell, nb.worker))
    np.testing.assert_allclose(there, here, rtol=1e-5, atol=1e-6)
    return here


@pytest.mark.parametrize("case", CELLS)
def test_a_called_network_gives_the_same_numbers_and_follows_its_variables(tf_nb, case):
    tf_nb.cell(CELLS[case])
    first = tf_nb.cell("np.asarray(policy(X))")
    assert tf_nb.send("policy").needs_tensorflow
    agree(tf_nb)

    tf_nb.watch()
    tf_nb.sync()
    np.testing.assert_array_equal(agree(tf_nb), first)
    assert tf_nb.sync() is None
    if tf_nb.cell("[v.assign(v * 1.5 + 0.01).shape for v in sent.variables if v.dtype in ('float32', tf.float32)]"):
        assert tf_nb.sync().parcel is None
        if case != "normalization":  # It computes with constants that only `adapt` and `load_weights` renew.
            assert not np.array_equal(agree(tf_nb), first)


@pytest.mark.parametrize("cell", [SEQUENTIAL, FUNCTIONAL, SUBCLASSED], ids=["sequential", "functional", "subclassed"])
def test_a_fitted_model_trains_on_as_it_would_in_the_notebook(tf_nb, cell):
    tf_nb.cell(cell + FIT + "before = policy.train_function, policy.predict_function, set(vars(policy))")
    tf_nb.send("policy")
    assert tf_nb.cell("before == (policy.train_function, policy.predict_function, set(vars(policy)))")
    facts = "[(v.path, v.shape) for v in policy.trainable_weights], len(policy.variables), policy.metrics_names"
    assert tf_nb.worker(facts) == tf_nb.cell(facts)
    for run in (tf_nb.cell, tf_nb.worker):
        run("policy.fit(X, X[:, :2], verbose=0, shuffle=False); policy.summary(print_fn=lambda *a, **k: None)\nNone")
    agree(tf_nb)


def test_a_copied_model_can_be_built_on_and_saved(tf_nb):
    tf_nb.cell(f"policy = {MLP}; x = keras.Input((4,)); policy = keras.Model(x, policy(x) * 2)")
    tf_nb.send("policy")
    tf_nb.worker("policy.save('copy.keras'); policy = keras.models.load_model('copy.keras')")
    agree(tf_nb)
    tf_nb.send("policy")
    agree(tf_nb, "keras.Model(policy.inputs[0], policy.layers[1](policy.inputs[0]))(X)")


def test_a_copied_module_lists_and_checkpoints_its_variables(tf_nb):
    tf_nb.cell(MODULE + "policy(X)\nNone")
    tf_nb.send("policy")
    assert tf_nb.worker("len(policy.trainable_variables)") == tf_nb.cell("len(policy.trainable_variables)") == 7
    tf_nb.worker("path = tf.train.Checkpoint(net=policy).save('module')")
    assert tf_nb.worker("len(tf.train.list_variables(path))") == 7 + 2


def test_models_that_share_a_trunk_still_share_it(tf_nb):
    tf_nb.cell("""
        x = keras.Input((4,)); trunk = keras.layers.Dense(8); h = trunk(x)
        actor, critic = keras.Model(x, keras.layers.Dense(2)(h)), keras.Model(x, keras.layers.Dense(1)(h))
        both = actor, critic
    """)
    tf_nb.send("both")
    assert tf_nb.worker("both[0].layers[1] is both[1].layers[1], both[0].weights[0] is both[1].weights[0]") == (1, 1)
    assert tf_nb.cell("len(Sender('policy').snapshot(actor).variables)") == 4  # The critic's head stays behind.


def test_a_method_keeps_its_object_alive(tf_nb):
    tf_nb.cell(CELLS["tf_function_method"])
    tf_nb.send("policy")
    tf_nb.worker("import gc; gc.collect()")
    agree(tf_nb)


def test_an_env_whose_reward_calls_a_model_gives_the_notebooks_rewards(tf_nb):
    tf_nb.cell(f"""
        model = {MLP}
        @tf.function
        def score(x): return model(x[None])[0, 0]
        class Learned(gym.Wrapper):
            def step(self, action):
                observation, _, *rest = super().step(action)
                return observation, float(score(observation)), *rest
        make = lambda: Learned(gym.make("CartPole-v1"))
        score(X[0]).shape
    """)
    assert tf_nb.send("make").needs_tensorflow
    for run in (tf_nb.cell, tf_nb.worker):
        run("env = make(); env.reset(seed=0)\nNone")
    assert len(set(agree(tf_nb, "[env.step(0)[1] for _ in range(4)]"))) == 4


def test_a_model_comes_back_from_the_worker(tf_nb):
    tf_nb.cell(SUBCLASSED + "policy(X)\nNone")
    tf_nb.send("policy")
    frames = tf_nb.worker("encode(policy, 'the result')")
    assert tf_nb.cell(f"back = decode({frames!r})\ntype(back) is Net, np.array_equal(back(X), policy(X))") == (1, 1)


@pytest.mark.parametrize(
    ("cell", "needed"),
    [
        ("w = np.ones(4); policy = lambda x: x @ w", False),
        (f"w = {MLP}.get_weights(); policy = lambda x: x @ w[0]", False),
        ("class policy(gym.Env):\n    def step(self, a): return np.zeros(1)", False),
        ("def policy(x):\n    import tensorflow\n    return x", True),
        ("policy = lambda x: keras.ops.relu(x)", True),
        ("policy = tf.nn.relu", True),
        ("c = tf.constant(1); policy = lambda: c", True),
        ("open('with_tf.py', 'w').write('import keras\\ndef f(): pass')\nfrom with_tf import f as policy", True),
        (
            "open('late.py', 'w').write('def f(): g()\\ndef g(): import keras')\nfrom late import f as policy",
            True,
        ),
        ("open('no_tf.py', 'w').write('import numpy\\ndef f(): pass')\nfrom no_tf import f as policy", False),
    ],
)
def test_only_what_uses_tensorflow_needs_it(tf_nb, nb, cell, needed):
    tf_nb.cell(f"__import__('importlib').invalidate_caches()\n{cell}")
    parcel = tf_nb.cell("pack(policy, 'policy')")
    assert parcel.needs_tensorflow == needed
    if not needed and "no_tf" not in cell:
        assert not nb.worker("parcel.open()\n'tensorflow' in sys.modules", parcel=parcel)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("thing = tf.function(lambda x: x).get_concrete_function(X)", "Send the tf.function"),
        ("thing = tf.compat.v1.Session(graph=tf.Graph())", "a TensorFlow 1 Session"),
        ("with tf.Graph().as_default(): thing = tf.compat.v1.placeholder('float32')", "TensorFlow 1 graph"),
        ("with tf.Graph().as_default(): thing = tf.Variable(1.0)", "TensorFlow 1 graph"),
        ("thing = iter(tf.data.Dataset.range(3))", "dataset"),
        ("thing = tf.data.Dataset.range(3)", "dataset"),
        ("thing = tf.summary.create_file_writer('logs')", "summary writer"),
        (
            "m = tf.Module(); m.f = tf.function(lambda x: x, input_signature=[tf.TensorSpec(())])\n"
            "tf.saved_model.save(m, 'saved'); thing = tf.saved_model.load('saved')",
            "tf.saved_model.load(path)",
        ),
    ],
)
def test_what_belongs_to_a_runtime_is_refused_with_the_way_out(tf_nb, cell, words):
    tf_nb.cell(f"{cell}\ndef act(x): return thing\ndef policy(x): return act(x)")
    text = tf_nb.refusal("policy")
    assert text.startswith("Can't send policy → act → thing")
    assert words in text


def test_the_factory_that_the_session_error_suggests_works_and_runs_once(tf_nb):
    tf_nb.cell("session = tf.compat.v1.Session(graph=tf.Graph())")
    advice = tf_nb.refusal("session").partition("there:\n\n")[2]
    graph = "inputs = tf.compat.v1.placeholder('float32'); actions = inputs * 2; sys.builds += 1"
    for run in (tf_nb.cell, tf_nb.worker):
        run("sys.builds = 0")
    tf_nb.cell(advice.replace("inputs, actions = ...", graph))
    tf_nb.cell("act = policy\ndef policy(x): return act(x) + noise")
    tf_nb.watch()
    for noise in (0, 0, 1, 2):
        tf_nb.cell(f"noise = {noise}")
        tf_nb.sync()
        np.testing.assert_array_equal(agree(tf_nb), tf_nb.cell("X * 2 + noise"))
    assert tf_nb.worker("sys.builds") == 1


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
    assert tf_nb.sync().parcel is not None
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
