import os
import uuid

from gpuworkers.bridge.sending.ids import TaskIds
from gpuworkers.processes.per_process import PerProcess


def test_ids_are_distinct_random_uuids():
    ids = TaskIds()
    made = {ids.new() for _ in range(1000)}
    assert len(made) == 1000
    assert {(uuid.UUID(each).version, uuid.UUID(each).variant) for each in made} == {(4, uuid.RFC_4122)}
    assert {str(uuid.UUID(each)) for each in made} == made


def test_a_forked_process_does_not_repeat_its_parents_ids():
    ids, (reader, writer) = PerProcess(TaskIds), os.pipe()
    ids().new()
    if not (pid := os.fork()):
        os.write(writer, ids().new().encode())
        os._exit(0)
    os.waitpid(pid, 0)
    with os.fdopen(reader) as pipe, os.fdopen(writer, "w"):
        assert pipe.read(36) not in {ids().new() for _ in range(100)}
