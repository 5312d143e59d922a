"""The reducers, which take each kind of object apart, and the functions that rebuild it.
Runs in the notebook and in workers.

A `reduce_*` function runs in the process that sends. The functions that it returns run in the process that loads.
`registry` chooses the reducer for a class.
"""
