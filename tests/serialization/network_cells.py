"""Cells that define `policy`, a function of a batch."""

import numpy as np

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
