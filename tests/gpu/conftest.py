import os

import filelock
import pytest
import trained
from card import DEVICE, ON_GPU, cases, replay_graphs_by_tape


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A task's keys. Each model is trained once, for all of the suite's processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    folder.mkdir(exist_ok=True)

    def make(task):
        saved = folder / f"{task}.keys"
        with filelock.FileLock(folder / "lock"):
            if not saved.exists():
                saved.write_text("\n".join(trained.TASKS[task](folder)))
        common = f"device={DEVICE}", f"timing.pairs={cases(6, 1)}", "min_speedup=0"
        return [*saved.read_text().splitlines(), *common]

    return make


@pytest.fixture
def graphs(monkeypatch):
    """Lets the swap cuda_graphs run on a CPU too."""
    if not ON_GPU:
        replay_graphs_by_tape(monkeypatch)
