"""A Ray cluster of two nodes on loopback. As a script, it runs a command with the address in RAY_ADDRESS."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from vouchrl.lean import toolchain


@contextmanager
def two_nodes():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # its sockets need short paths
        # Without this file Ray's head asks cloud metadata servers where it is, even with usage reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(VOUCHRL_LEAN_HOME=str(toolchain.home()), HOME=home, RAY_TMPDIR=home)
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # the last means loopback
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=False)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    with two_nodes() as nodes:
        code = subprocess.run(sys.argv[1:], env={**os.environ, "RAY_ADDRESS": nodes.address}).returncode
    sys.exit(code)
