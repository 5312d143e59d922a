import numpy as np
import pytest
from network_cells import CELLS, FIT, FUNCTIONAL, MLP, MODULE, SEQUENTIAL, SUBCLASSED, agree

pytestmark = pytest.mark.slow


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
        assert tf_nb.sync().payload is None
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
    payload = tf_nb.cell("pack(policy, 'policy')")
    assert payload.needs_tensorflow == needed
    if not needed and "no_tf" not in cell:
        assert not nb.worker("payload.open()\n'tensorflow' in sys.modules", payload=payload)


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
