"""Policies: the heads and their senders in the notebook, and what chooses actions in a worker. It knows no env.

    notebook                                                     worker
    head ──── sender ───────────── HeadConfig ─────────────────▶ receiver ──▶ actors ──▶ samplers
    network ─ network_sender ─┬─ engines/numpy_mlp ─ weights ──▶ NumPy   ◀──────┤
                              ├─ engines/litert ──── weights ──▶ LiteRT  ◀──────┤
                              └─ serialization ───── the model ▶ TensorFlow ◀───┘
    function ─ serialization ──────────────────────────────────▶ callables

`tf_heads` and `tf_distributions` repeat the workers' arithmetic in the notebook's TensorFlow, for losses.
"""
