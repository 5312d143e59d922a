"""Translates an env's methods to machine code, if they use only what is known to agree with Python.

    bytecode ──▶ interpreter, calls ──▶ scalars, arrays, lists ──▶ emitter ──▶ LLVM
                    ▲   │
                    │   └─ allowed: the functions and methods that may be called
                    └───── the libraries: most of those, written in Python with a few primitives

The interpreter runs bytecode on values that stand for what the machine code will compute, and every call is inlined.
There are two ways out of agreeing with Python:

- A `Refusal`, while translating: the line uses something that isn't allowed, and the env runs in Python.
- A doubt, while running: Python would raise here, or a whole number would outgrow 64 bits, or the like. The machine
  code stops, and Python takes that step. So a doubt is never wrong, only slow.
"""
