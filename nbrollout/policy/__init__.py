"""Heads, and the engines that run a network. Nothing here knows about envs, only about their spaces.

notebook                                              worker
  head ───── sender ──▶ Plan ───────────────────────▶ holder ──▶ actors ──▶ sampling
  network ── networks ─┬▶ tracing ─▶ convert ─▶ split ─▶ litert    │
                       ├▶ mlp (NumPy) ────────────────▶ mlp ◀──────┤
                       └▶ transfer ───────────────────▶ tf_engine ◀┘
  callable ── transfer ───────────────────────────────▶ callables
"""
