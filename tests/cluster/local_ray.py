"""A Ray cluster whose nodes are all on this machine, and which neither listens to nor calls any other."""

import contextlib
import inspect
import logging
import os
import tempfile
from unittest import mock

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux too: Ray uses the loopback address, and doesn't look for a route outside.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # Or anything else on the machine would starve the actors.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
NODE = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 100 << 20}


@contextlib.contextmanager
def local_cluster(cpus, log_to_driver=True, **head):
    """Starts a head node and connects to it. More come from `cluster.add_node(num_cpus=n, **NODE)`."""
    with contextlib.ExitStack() as stack:
        # Not under pytest's own folder, whose name is too long for a socket's.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True))
        stack.enter_context(mock.patch.dict(os.environ, SETTINGS, RAY_TMPDIR=folder))
        os.environ.pop("RAY_ADDRESS", None)
        import ray
        from ray.cluster_utils import Cluster

        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage reports off, this process asks cloud metadata addresses where it runs.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        # With a token, Ray would write one into the home folder.
        options = {"enable_token_auth": False} if "enable_token_auth" in inspect.signature(Cluster).parameters else {}
        cluster = Cluster(**options)
        stack.callback(cluster.shutdown)
        cluster.add_node(num_cpus=cpus, no_monitor=True, **NODE, **head)
        stack.callback(ray.shutdown)
        ray.init(address=cluster.address, logging_level=logging.ERROR, log_to_driver=log_to_driver)
        yield cluster
