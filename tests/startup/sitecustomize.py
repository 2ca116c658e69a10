"""What each Python that the tests start does first, so that it starts sooner. conftest.py puts it on PYTHONPATH."""

import gc
import os
import sys

gc.set_threshold(50_000)  # at Python's own 700, collecting takes a quarter of the time to import TRL

# OpenEnv does without its web page, whose gradio takes longer to import than all the rest of a server.
if "ENABLE_WEB_INTERFACE" not in os.environ:
    sys.modules["openenv.core.env_server.web_interface"] = None

_words = [*sys.orig_argv[1:], "", ""]
_is_launcher = _words[0].endswith("/torchrun") or _words[1] in ("torch.distributed.run", "accelerate.commands.launch")
_is_rank = _words[0] == "-u" and "LOCAL_RANK" in os.environ
if "TEST_FORK_SERVERS" in os.environ and (_is_launcher or _is_rank or "preloaded" in sys._xoptions):
    import fork_server

    fork_server.hand_over()
