"""For tests that take a model from one state to another."""

from gpuworkers.settings.schema import Replicas
from gpuworkers.worker.transitions import ReplicaState

ELASTIC = {"replicas": Replicas(0, 1, 1), "idle_timeout": 1000}


def until(world, state):
    """Returns the seconds that it took."""
    start = world.now
    world.run_until(lambda: world.state.model is state)
    return round(world.now - start, 6)


def delay_after_a_crash(world):
    crashed, start = world.process, world.now
    world.kill_process()
    world.run_until(lambda: world.process is not crashed and world.state.model is ReplicaState.READY)
    return round(world.now - start, 6)
