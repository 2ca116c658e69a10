import os

import pytest
import servers
from hypothesis import settings

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",  # tiny models gain nothing from threads
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VOUCHRL_KEY", str(tmp_path_factory.getbasetemp() / "keys" / "signing.key"))


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("vouchrl.core.retry.FIRST_PAUSE", 0.0)


@pytest.fixture(scope="session")
def server():
    with servers.running() as address:
        yield f"http://{address}"
