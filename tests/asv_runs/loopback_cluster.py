"""Runs a two-node Ray cluster on loopback. A line on its input kills the second node, and the end of it both."""

import os
import sys

from longwatch.measure.runner.ray.cluster import local_nodes, retry_start

with local_nodes() as options:
    from ray.cluster_utils import Cluster

    cluster = Cluster(enable_token_auth=False)
    # By default a dead node is noticed after twenty seconds.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200, "health_check_timeout_ms": 60_000}
    os.environ["TOY_NODE"] = "survivor"
    retry_start(lambda: cluster.add_node(**options, _system_config=quick, no_monitor=True, include_log_monitor=False))
    os.environ["TOY_NODE"] = "doomed"
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # with one core, it is other hardware
    doomed = retry_start(lambda: cluster.add_node(**options))
    print(cluster.address, flush=True)
    if sys.stdin.readline():
        cluster.remove_node(doomed, allow_graceful=False)
        sys.stdin.read()
    cluster.shutdown()
