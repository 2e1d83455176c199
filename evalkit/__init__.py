"""Is a lossy kernel really faster, and is the model still good enough at its task?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalkit.api import apply, run
    from evalkit.errors import EvalkitError
    from evalkit.gate.accuracy import judge
    from evalkit.gate.verdict import Verdict
    from evalkit.tasks.task import Prediction, Task
    from evalkit.workbench.bench import Workbench

__all__ = ["EvalkitError", "Prediction", "Task", "Verdict", "Workbench", "apply", "judge", "run"]

# Imported on first use, so that `evalkit --help` stays instant.
_MODULE_OF = {
    "EvalkitError": "evalkit.errors",
    "Prediction": "evalkit.tasks.task",
    "Task": "evalkit.tasks.task",
    "Verdict": "evalkit.gate.verdict",
    "Workbench": "evalkit.workbench.bench",
    "apply": "evalkit.api",
    "judge": "evalkit.gate.accuracy",
    "run": "evalkit.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'evalkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
