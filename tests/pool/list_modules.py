"""A task that lists a worker's modules. It has a file of its own, so that sending it imports nothing else."""

import sys


class ListModules:
    def run(self, context):
        return list(sys.modules)
