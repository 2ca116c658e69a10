"""Starting a run from another's checkpoint, and following that link."""

import json
import shutil
from pathlib import Path

import pytest
import recipes
import sealed
from recipes import vouchrl
from transformers import TrainerCallback

from vouchrl import InputError
from vouchrl.evidence.files import file_digest
from vouchrl.verify import inspect, verify

FROM = ["--start-from", "parent/checkpoint-2"]
MENDED = ["env.reward=rewards.py:letters", "grpo.max_steps=4", "grpo.save_steps=1"]


def test_with_the_same_settings_a_child_reaches_its_parents_weights():
    sealed.train("parent")
    child = sealed.train("child", how={"start_from": "parent/checkpoint-3"})
    assert child.outcome["weights_sha256"] == sealed.outcome("parent")[0]
    with pytest.raises(InputError, match=r"grpo\.optim"):
        sealed.train("other", how={"start_from": "parent/checkpoint-3"}, optim="sgd")


def test_a_child_takes_a_mended_grader_and_verify_follows_its_link():
    recipe = recipes.write()
    recipes.train(recipe, out="parent")
    refusal = f"--start-from {Path.cwd()}/parent/checkpoint-2"
    assert refusal in recipes.train(recipe, MENDED[0], out="parent")[1]["error"]
    _, whole, _ = recipes.train(recipe, *MENDED, out="whole", flags=FROM)
    assert whole["parent"]["seal_sha256"] == file_digest(Path("parent/checkpoint-2/seal.json"))
    recipes.train(recipe, *MENDED, out="child", flags=[*FROM, "--stop-after-step", 3])
    assert recipes.train(recipe, *MENDED, out="child", flags=FROM)[1]["weights_sha256"] == whole["weights_sha256"]
    found = verify("child", full=True)
    assert (found["verdict"], found["parent"]["verdict"], sealed.statuses(found)["start"]) == ("pass", "pass", "holds")

    assert [point["step"] for point in inspect("child")["curve"]] == [0, 2, 3, 4]
    recipes.train(recipe, *MENDED, out="grandchild", flags=["--start-from", "child/checkpoint-3"])

    shutil.move("parent", "moved")
    assert "--parent says where" in " ".join(verify("grandchild")["not_checked"])
    assert verify("grandchild", full=True, parent="moved")["verdict"] == "pass"
    assert vouchrl("verify", "child", "--parent", "nowhere")[0] == 2
    assert verify("moved", parent="whole")["verdict"] == "inconclusive"
    found = verify("child")
    assert (found["verdict"], found["parent"]["verdict"], sealed.statuses(found)["start"]) == (
        "pass",
        None,
        "not_checked",
    )
    assert verify("child", full=True)["verdict"] == "inconclusive"
    assert vouchrl("verify", "child", "--parent", "moved")[1]["parent"]["verdict"] == "pass"
    assert verify("child", parent="whole")["verdict"] == "inconclusive"
    Path("moved/ledger/episodes.jsonl").write_text("{}\n")
    assert "its parent" in verify("child", parent="moved")["problems"][0]

    shutil.copytree("child", "orphan")
    sealed.forge(Path("child"), plan=lambda plan: plan["parent"].update(seal_sha256="0" * 64))
    sealed.forge(Path("orphan"), plan=lambda plan: plan.pop("parent"))
    assert [sealed.statuses(verify(run))["start"] for run in ("child", "orphan")] == ["fails"] * 2


def test_a_child_inherits_what_is_undecided_of_its_parent_and_not_the_loss_of_a_checkpoint():
    class Cooling(TrainerCallback):
        def on_step_end(self, *_, **__):
            parent.temperature = parent.generation_config.temperature = 0.5

    (parent := sealed.trainer("parent", max_steps=3, save_steps=2)).add_callback(Cooling())
    parent.train()
    sealed.train("child", max_steps=3, how={"start_from": "parent/checkpoint-2"})
    found = verify("child", full=True)
    assert found["verdict"] == "inconclusive" and "in its parent, settings" in found["undecided"][0]
    assert any("did not sample as the plan says" in text for text in found["warnings"])
    shutil.rmtree("parent/checkpoint-3")
    assert (verify("parent")["verdict"], verify("child")["verdict"]) == ("fail", "pass")


def test_the_readers_data_goes_to_the_run_that_is_bound_to_it():
    for out, how in {"parent": {"stop_after_step": 1}, "child": {"start_from": "parent/checkpoint-1"}}.items():
        trainer = sealed.trainer(out, prompts=[f"{out} {number}" for number in range(8)], max_steps=2)
        trainer.store_data = False
        trainer.train(**how)
        Path(f"{out}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in trainer.train_dataset))
    assert verify("child", full=True, data=["parent.jsonl", "child.jsonl"])["verdict"] == "pass"


def test_a_start_that_cannot_work_is_refused_by_name():
    recipe = recipes.write()
    recipes.train(recipe, out="parent")
    for out, checkpoint, settings, cause in [
        ("child", "parent", MENDED, "name one of its checkpoints"),
        ("child", "parent/checkpoint-7", MENDED, "no such checkpoint"),
        ("child", "project", MENDED, "not a sealed checkpoint"),
        ("child", "parent/checkpoint-2", [], "max_steps must be above"),
        ("child", "parent/checkpoint-2", [*MENDED, "lora.r=8"], "lora.r"),
        ("parent", "parent/checkpoint-2", MENDED, "a folder of its own"),
    ]:
        code, result, _ = recipes.train(recipe, *settings, out=out, flags=["--start-from", checkpoint])
        assert code == 2 and cause in result["error"], result
    Path("parent/checkpoint-2/adapter_model.safetensors").write_bytes(b"other")
    assert recipes.train(recipe, *MENDED, out="child", flags=FROM)[0] == 1 and not Path("child/plan.json").exists()
