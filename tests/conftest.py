import contextlib
import gc
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import servers
from hypothesis import settings
from startup import fork_server

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    USE_HUB_KERNELS="NO",  # on a GPU, transformers would download kernels for every model
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",  # tiny models gain nothing from threads
)

# A shell's background job inherits SIGINT as ignored, and the tests of Ctrl-C need it to interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(50_000)  # at Python's own 700, collecting takes a quarter of the time to import TRL

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    fork_server.remember_package_metadata()
    if hasattr(config, "workerinput"):  # it has inherited the rest
        return
    paths = [Path(__file__).with_name("startup"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    if not shutil.which("nvidia-smi") and "TEST_VLLM_OTHER_PYTHON" not in os.environ:  # neither survives a fork
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(fork_server.serving())


def pytest_runtest_setup():
    """Each train() collects garbage, and would walk all that has been imported or kept so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VOUCHRL_KEY", str(tmp_path_factory.getbasetemp() / "keys" / "signing.key"))


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("vouchrl.core.retry.FIRST_PAUSE", 0.0)


@pytest.fixture
def gpg_keys(monkeypatch):
    """A keyring with signer@example.org and other@example.org, whose public keys are in signer.asc and other.asc."""
    if not shutil.which("gpg"):
        pytest.skip("gpg is not installed")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # the agent's socket needs a short path
        monkeypatch.setenv("GNUPGHOME", home)
        try:
            for name in ("signer", "other"):
                make = ["--passphrase", "", "--quick-generate-key", f"{name}@example.org", "ed25519"]
                subprocess.run(["gpg", "--batch", *make], check=True, capture_output=True)
                subprocess.run(["gpg", "--armor", "--output", f"{name}.asc", "--export", f"{name}@"], check=True)
            yield
        finally:
            subprocess.run(["gpgconf", "--kill", "gpg-agent"], check=True)


@pytest.fixture(scope="session")
def server():
    with servers.running() as address:
        yield f"http://{address}"


@pytest.fixture
def losses(monkeypatch):
    """The episodes of every micro-batch that reaches the loss."""
    from vouchrl.train.trl.trainer import GRPOTrainer

    seen, compute = [], GRPOTrainer._compute_loss

    def watch(self, model, inputs):
        seen.append(inputs["episodes"])
        return compute(self, model, inputs)

    monkeypatch.setattr(GRPOTrainer, "_compute_loss", watch)
    return seen
