"""A real Ray cluster on loopback."""

import contextlib
import secrets
import shutil
import tempfile

import pytest

from tests.support.launch import LOOPBACK, ROOT

NODE = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}


@contextlib.contextmanager
def ray_cluster(cpus):
    """Run nodes with these numbers of CPUs, which reach nothing but each other. The first is the head."""
    folder = tempfile.mkdtemp(prefix="ray")  # short, since sockets lie in it
    with pytest.MonkeyPatch.context() as patch:
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray swaps 127.0.0.1 for a routable address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # else Ray saves one in the home folder
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "RAY_TMPDIR": folder,
            "PYTHONPATH": str(ROOT),
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # This server asks the clouds' metadata services, even with the dashboard and usage statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        head = {"include_dashboard": False, "no_monitor": True, "dashboard_agent_listen_port": 0}
        cluster = Cluster()
        try:
            cluster.add_node(**NODE | {"num_cpus": cpus[0]}, **head, _system_config=quick)
            for count in cpus[1:]:
                cluster.add_node(**NODE | {"num_cpus": count})
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            shutil.rmtree(folder, ignore_errors=True)
