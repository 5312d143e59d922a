"""Policies: the heads, what sends them to the workers, and what chooses actions. It knows nothing of envs.

    notebook                                                                   worker
    head ───── transfer/sender ────────────────────── HeadConfig ────────────▶ transfer/receiver ──▶ acting/actors
    network ── architectures ── its engine ─┬─ a graph once, then weights ───▶ LoadedGraph ◀────────────┤
                                            └─ or else the network itself ───▶ LoadedModel ◀────────────┤
    function ─ serialization ────────────────────────────────────────────────▶ acting/functions ◀───────┘

`heads/` says how outputs become actions, and gives losses their tensors. `keeping/` freezes, saves and loads a head.
All that depends on a network's library is behind the protocol in `engines/base.py`.
"""
