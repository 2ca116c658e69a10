"""Exports of sharded runs, from real `torch.distributed.checkpoint` folders that two ranks wrote."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sealed
import tiny
import torch
import twins
from peft import AutoPeftModelForCausalLM
from recipes import vouchrl
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from vouchrl.evidence.record import write_record

pytestmark = pytest.mark.xdist_group("shards")

SHARDS = "checkpoint-2/pytorch_model_fsdp_0"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("shards")), pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOUCHRL_KEY", str(tmp_path_factory.getbasetemp() / "keys" / "signing.key"))
        twins.on_two_ranks(
            Path(__file__).with_name("fsdp_ranks.py"), tiny.folder(), tiny.folder(tie_word_embeddings=True)
        )
    return folder


def changed(runs, name, change):
    run = Path(shutil.copytree(runs / name, "run"))
    change(run / "checkpoint-2")
    sealed.forge(run)
    return run


def assert_is_the_trained_model(runs, name, is_adapter):
    model = (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained("ship")
    torch.testing.assert_close(
        model(torch.arange(5, 25)[None]).logits, torch.load(runs / f"{name}.pt"), atol=1e-4, rtol=0
    )
    assert AutoTokenizer.from_pretrained("ship").chat_template == tiny.CHATML and vouchrl("verify", "ship")[0] == 0
    assert {file.suffix for file in Path("ship").iterdir()} == {".jinja", ".json", ".md", ".safetensors"}


@pytest.mark.parametrize(
    ("name", "merge"),
    [
        ("whole", False),
        ("tied", False),
        ("full-state", False),
        ("adapter", False),
        ("adapter", True),
        ("full-state-adapter", False),
    ],
)
def test_shards_become_the_trained_model_and_no_optimiser_is_shipped(runs, name, merge):
    assert len(list((runs / name / SHARDS).glob("*.distcp"))) == (0 if "full" in name else 2)
    assert list((runs / name / "checkpoint-2").glob("optimizer*"))
    code, result, _ = vouchrl("export", runs / name, "--out", "ship", *["--merge"] * merge)
    assert code == 0, result
    assert_is_the_trained_model(runs, name, "adapter" in name and not merge)


@pytest.mark.parametrize("name", ["whole", "adapter"])
def test_a_checkpoint_of_shards_alone_takes_its_settings_from_the_named_model(runs, name):
    """Earlier releases saved nothing else."""

    def strip(checkpoint):
        for file in {*checkpoint.glob("*config.json"), *checkpoint.glob("tokenizer*"), *checkpoint.glob("*.jinja")}:
            file.unlink()

    assert vouchrl("export", changed(runs, name, strip), "--out", "ship")[0] == 0
    assert_is_the_trained_model(runs, name, name == "adapter")


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("touched").absolute(),)


def as_deepspeed(checkpoint):
    (checkpoint / "pytorch_model_fsdp_0").rename(checkpoint / "global_step2")
    (checkpoint / "zero_to_fp32.py").write_text("")


def without_a_weight(checkpoint):
    weights = load_file(Path(tiny.folder(), "model.safetensors"))
    save_file({k: v for k, v in weights.items() if k != "model.norm.weight"}, checkpoint / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (as_deepspeed, "python run/checkpoint-2/zero_to_fp32.py run/checkpoint-2 OUT"),
        (lambda folder: shutil.rmtree(folder / "pytorch_model_fsdp_0"), "has no weights"),
        (lambda folder: (folder / "pytorch_model_fsdp_0/__1_0.distcp").unlink(), "accelerate merge-weights run/"),
        (
            lambda folder: (folder / "pytorch_model_fsdp_0/.metadata").write_bytes(pickle.dumps(Touching())),
            "no checkpoint needs",
        ),
        (without_a_weight, "does not load: ValueError: it has no model.norm.weight"),
    ],
    ids=["deepspeed", "nothing", "lost-shard", "foreign-pickle", "lost-weight"],
)
def test_what_would_not_load_is_refused(runs, change, error):
    code, result, _ = vouchrl("export", changed(runs, "whole", change), "--out", "ship")
    assert code == 2 and error in result["error"] and not Path("ship").exists() and not Path("touched").exists()


def test_the_check_of_an_export_asks_for_no_kernels(runs):
    """The tests turn the Hub's kernels off, and users do not."""
    usual = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"} | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", "vouchrl", "export", runs / "whole", "--out", "ship"], check=True, env=usual)
    assert_is_the_trained_model(runs, "whole", False)


def test_an_export_without_weights_does_not_verify():
    Path("ship").mkdir()
    Path("ship/README.md").write_text("A model")
    write_record(Path("ship"), "export", {"run": {}, "merged": False})
    assert vouchrl("verify", "ship")[1]["problems"] == ["the export has no weights; export its run again"]
