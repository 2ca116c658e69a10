"""Start one of NeMo Gym's resources servers by itself, on loopback, and print its URL and its example tasks.

    PYTHON serve.py NAME [PORT] [CONFIG]

PYTHON is one that has the package `nemo-gym`. `gym env start` does the same for each of its servers, but also starts
Ray, an agent and a model's server, none of which vouchrl needs. A server that uses Ray itself still starts it.
"""

import json
import os
import runpy
import socket
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import yaml

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def announce(port: int, tasks: Path) -> None:
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, port)):
                break
        time.sleep(0.1)
    os.write(OUTPUT, f"http://{HOST}:{port}\n{tasks}\n".encode())


def main(name: str, port: str = "0", config: str = "") -> None:
    folder = Path(find_spec("nemo_gym").origin).parent.parent / "resources_servers" / name
    files = sorted(folder.glob(f"configs/{config or '*'}.yaml"), key=lambda file: file.stem != name)
    if not files:
        sys.exit(f"{folder} has no such server or configuration")
    key, entry = next(pair for pair in yaml.safe_load(files[0].read_text()).items() if "resources_servers" in pair[1])
    [settings] = entry["resources_servers"].values()
    settings |= {"host": HOST, "port": int(port) or free_port(), "num_workers": 1}
    whole = {key: entry, "dry_run": False, "head_server": {"host": HOST, "port": free_port()}}
    os.environ |= {"NEMO_GYM_CONFIG_DICT": json.dumps(whole), "NEMO_GYM_CONFIG_PATH": key}
    threading.Thread(target=announce, args=[settings["port"], folder / "data/example.jsonl"], daemon=True).start()
    os.chdir(folder)
    sys.path[0] = str(folder)
    runpy.run_path(settings["entrypoint"], run_name="__main__")


if __name__ == "__main__":
    OUTPUT = os.dup(1)
    os.dup2(2, 1)  # what the server prints goes to standard error
    main(*sys.argv[1:] or sys.exit(__doc__))
