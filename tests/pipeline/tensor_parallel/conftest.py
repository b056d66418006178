from multiprocessing.connection import Pipe

import pytest

from tests.support.forking import CONTEXT
from towline.pipeline.tensor_parallel import nursery


@pytest.fixture(scope="module")
def warm_nursery():
    """Helpers come from a process that has done the imports, and has compiled most of the kernels."""
    ours, theirs = Pipe()
    process = CONTEXT.Process(target=nursery.serve, args=(theirs, True), daemon=True)
    with pytest.MonkeyPatch.context() as patch, ours:
        with theirs:
            process.start()
        patch.setattr(nursery, "_current", nursery.Nursery(ours))
        yield process
    process.join()
