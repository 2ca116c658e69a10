"""RL post-training you can check."""

from typing import TYPE_CHECKING, Any

from vouchrl.core.episode import Episode
from vouchrl.core.errors import CheckFailed, Fault, InputError, Stopped, VouchError
from vouchrl.core.version import VERSION

if TYPE_CHECKING:
    from vouchrl.grading.bindings import stateful
    from vouchrl.train.trl.trainer import GRPOTrainer

__version__ = VERSION
__all__ = [
    "CheckFailed",
    "Episode",
    "Fault",
    "GRPOTrainer",
    "InputError",
    "Stopped",
    "VouchError",
    "__version__",
    "stateful",
]


def __getattr__(name: str) -> Any:
    if name == "stateful":
        from vouchrl.grading.bindings import stateful

        return stateful
    # The trainer imports torch, which takes seconds and which most of the package does without.
    if name == "GRPOTrainer":
        from vouchrl.train.compat import require_supported

        require_supported()
        from vouchrl.train.trl.trainer import GRPOTrainer

        return GRPOTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
