"""Running an OpenEnv app with uvicorn."""

import os
import socket
from collections.abc import Callable
from typing import Any

from vouchrl.core.errors import InputError
from vouchrl.core.extras import require_extra


def prepare_sdk() -> None:
    """Call before importing the SDK: it checks that the SDK is there, and stops its dependencies calling out."""
    require_extra("serve")
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    os.environ.setdefault("FASTMCP_CHECK_FOR_UPDATES", "off")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def serve(app: Any, host: str, port: int, listening: Callable[[str], None]) -> None:
    """Serve `app` until a signal ends it. `listening` gets the URL, which for port 0 is not known beforehand."""
    import uvicorn

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listening(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])
