from multiprocessing.connection import Pipe

import pytest

from tests.support.forking import CONTEXT
from towline.pipeline.tensor_parallel import fork_server


@pytest.fixture(scope="module")
def warm_fork_server():
    """Shard processes come from one that has done the imports, and has compiled most of the kernels."""
    ours, theirs = Pipe()
    process = CONTEXT.Process(target=fork_server.serve, args=(theirs, True), daemon=True)
    with pytest.MonkeyPatch.context() as patch, ours:
        with theirs:
            process.start()
        patch.setattr(fork_server, "_current", fork_server.ForkServer(ours))
        yield process
    process.join()
