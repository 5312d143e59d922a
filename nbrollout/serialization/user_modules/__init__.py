"""Sends what a cell has changed in the user's own modules. `offers` runs in the worker, and the rest in the notebook.

A worker imports those modules from their files, so it would otherwise miss a change such as `helper.W[0] = 5`.

    reachable_code   finds the code in user modules that the code being sent can reach
    variables        decides, for each variable that this code names, whether to send it, with the help of:
    bindings           how the module's source first assigns it
    digests            whether it has changed, and whether it differs from the worker's (so a worker runs this too)
    offers           takes the value in the worker, or refuses if it differs and can't come
    installed_envs   does the little that is needed for installed packages: patches to the modules of their envs
"""
