import asyncio

import pytest
from ray.exceptions import RayTaskError

from moeray.cluster.calls import EngineFailure, result


def test_a_ranks_own_error_is_an_engine_failure_with_its_traceback():
    async def call():  # raises as Ray does, with a class that is both the cause's and its own
        raise RayTaskError("run", "the traceback", RuntimeError("connection reset")).as_instanceof_cause()

    with pytest.raises(EngineFailure, match=r"(?s)rank 1 failed: RuntimeError\('connection reset'\).*the traceback"):
        asyncio.run(result("rank 1", call()))
