"""Each lie fails under its own claim's name, and an honest run's claims hold."""

import base64
import json
import logging
import random
import shutil
import tarfile
from pathlib import Path

import liars
import pytest
import recipes
import sealed
import tiny
import trl
import twins
from liars import RUN
from recipes import vouchrl
from sealed import forge, statuses
from securesystemslib.dsse import Envelope
from securesystemslib.signer import CryptoSigner

from vouchrl import GRPOTrainer, InputError
from vouchrl.evidence.claims import OF_A_RUN
from vouchrl.evidence.record import read_record
from vouchrl.runs import step_checks
from vouchrl.runs.task_order import TaskOrder
from vouchrl.verify import verify

NAMES = [name for name, _, _ in OF_A_RUN]


def failing(result):
    return [name for name, status in statuses(result).items() if status == "fails"]


@pytest.mark.parametrize(
    ("claim", "lie"),
    [pytest.param(claim, lie, id=lie.__name__) for claim, lies in liars.LIES.items() for lie in lies],
)
def test_a_lie_fails_under_its_own_claim(claim, lie):
    lie()
    result = verify(RUN, full=True)
    also = ["settings"] if "behind_a_flag" in lie.__name__ else []  # the flag is a lie too
    assert (result["verdict"], failing(result)) == ("fail", [*also, claim]), result["claims"]


@pytest.mark.parametrize("adapter", [None, {"init_lora_weights": True}], ids=["all-weights", "lora"])
@pytest.mark.parametrize("precision", liars.BF16)
@pytest.mark.parametrize(
    ("claim", "lie"),
    [("samples", "best_of_eight"), ("model", "swapped_weights"), ("updates", "one_foreign_update_among_twenty")],
)
def test_lies_are_caught_in_bf16(claim, lie, precision, adapter):
    getattr(liars, lie)(adapter=adapter, **liars.BF16[precision])
    assert failing(result := verify(RUN, full=True)) == [claim], result["claims"]


def test_a_change_to_the_optimiser_that_rounding_could_explain_is_counted_as_unseen():
    liars.optimiser_nudged_within_rounding()
    result = verify(RUN, full=True)
    assert result["verdict"] != "pass" and result["unseen"]["weights"] == pytest.approx(0.03 / 1.03, rel=0.01)


@pytest.mark.parametrize(("share", "verdict"), [(0, "pass"), (0.04, "fail")])
def test_a_large_models_states_are_compared_from_files(share, verdict, monkeypatch):
    monkeypatch.setattr("vouchrl.verify.states._MOST_IN_MEMORY", 0)
    liars.foreign_gradient(share)
    assert verify(RUN, full=True)["verdict"] == verdict


def test_every_claim_of_an_honest_recipe_holds_and_is_shown():
    Path("key.pub").write_text(vouchrl("key")[1]["public_key"])
    liars.recipe(audit=True, **{"env.reward": "rewards.py:exact"})
    shutil.rmtree("project")
    code, result, _ = vouchrl("verify", RUN, "--full", "--key", "key.pub")
    assert (code, statuses(result)) == (0, dict.fromkeys(NAMES, "holds")), result["claims"]
    assert result["unseen"]["weights"] == 0 and "no step had signal" in result["warnings"][0]

    plain = verify(RUN)
    open_claims = [claim for claim in plain["claims"] if claim["status"] != "holds"]
    assert [claim["name"] for claim in plain["claims"]] == NAMES and len(open_claims) == 10
    assert all(claim["status"] == "not_checked" and claim["flag"] in claim["how"] for claim in open_claims)
    console = recipes.CliRunner().invoke(recipes.app, ["verify", str(RUN)]).stdout
    for text in (console, (RUN / "report.html").read_text().replace("&#39;", "'")):
        assert all(statement in text for _, statement, _ in OF_A_RUN) and "no step had signal" in text.lower()


def test_the_reader_is_told_of_an_audit_that_was_skipped_or_failed():
    liars.recipe()
    assert verify(RUN)["warnings"] == ["the audit of the reward was skipped"]
    fault = {"kind": "constant", "severity": "fault", "message": "it pays for anything", "example": {}}
    audit = {"audit": {"verdict": "fail", "findings": [fault]}}
    forge(RUN, plan=lambda plan: plan.update(audit), record=lambda facts: facts.update(audit))
    assert verify(RUN)["warnings"] == ["the audit of the reward failed: it pays for anything"]


def test_a_recipe_that_goes_on_from_an_adapter_names_it():
    liars.recipe()
    RUN.rename("earlier")
    liars.recipe(model=str(Path("earlier/checkpoint-4").absolute()))
    assert verify(RUN, full=True)["verdict"] == "pass"
    shutil.copy("earlier/checkpoint-2/adapter_model.safetensors", "earlier/checkpoint-4")
    assert failing(verify(RUN, full=True)) == ["start"]


def test_a_servers_claims_hold(server):
    recipes.run(recipes.write(f'url = "{server}/say"\neval_episodes = 3'), out=RUN)
    result = verify(RUN, full=True)
    assert result["verdict"] == "pass" and statuses(result)["held_out_tasks"] == "holds", result["claims"]
    forge(RUN, lambda step, _: step.episodes[0]["messages"][1].update(content="the answer is 7"))
    assert failing(verify(RUN, full=True, gym_url="http://127.0.0.1:1")) == ["text"]


@pytest.mark.parametrize("kind", ["rows", "one-task"])
def test_a_score_on_training_tasks_is_never_called_held_out(server, kind):
    if kind == "rows":
        file = recipes.write()
        Path("project/test.jsonl").write_text(
            '{"prompt": "Task\\u200b  3:\\ufe0f", "answer": "no"}\n{"prompt": "new", "answer": "no"}'
        )
    else:
        file = recipes.write(f'url = "{server}/constant"\neval_episodes = 2')
    command = ["train", str(file), "--out", "run", "--no-audit"]
    texts = [recipes.CliRunner().invoke(recipes.app, words).stdout for words in (command, ["eval", str(file)])]
    assert vouchrl("export", RUN, "--out", "model")[0] == 0
    for text in [*texts, Path("model/README.md").read_text()]:
        assert "raining" in text and "held" not in text.lower(), text
    assert "Held out" not in (RUN / "report.html").read_text()
    after = read_record(RUN / "record.json").predicate["eval"]["after"]
    assert (after["held_out"], after["trained_on"]) == (False, 1 if kind == "rows" else 2)
    result = verify(RUN, full=True)
    assert [statuses(result)[name] for name in ("held_out_tasks", "held_out_scores")] == ["inconclusive", "holds"]
    assert "not held out" in str(result["warnings"]) and verify(RUN)["verdict"] == "pass"


def test_a_scripts_data_is_stored_or_given():
    trainer = sealed.trainer(RUN)
    trainer.store_data = False
    trainer.train()
    assert not (RUN / "inputs/train.jsonl").exists() and "--data" in str(verify(RUN, full=True)["undecided"])
    Path("data.csv").write_text("prompt\n" + "".join(f"task {number}\n" for number in range(6)))
    assert vouchrl("verify", RUN, "--full", "--data", "data.csv")[0] == 0
    Path("data.csv").write_text("prompt\ntask 0\n")
    assert "data.csv is not data that the run is bound to" in str(verify(RUN, data="data.csv")["undecided"])
    assert vouchrl("verify", RUN, "--data", "nowhere.csv")[0] == 2


def test_what_a_subclass_or_another_sampler_does_is_never_said_to_hold():
    class Shaped(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"advantages": batch["advantages"].clamp(min=0)}

    sealed.train(RUN, kind=Shaped)
    sealed.train("other", generation_kwargs={"typical_p": 0.9})  # which our samplers do not apply
    for run, claim, cause in [(RUN, "advantages", "Shaped._generate"), ("other", "samples", "may have been picked")]:
        result = verify(run, full=True)
        assert result["verdict"] == "inconclusive" and [cause in text for text in result["undecided"]] == [True]
        assert statuses(result)[claim] == "inconclusive" and statuses(verify(run))[claim] == "not_checked"


@pytest.mark.parametrize("lie", ["swapped_weights", "config_names_other_weights", "adapter_names_another_base"])
def test_export_refuses_and_eval_warns_of_another_model(lie, caplog):
    getattr(liars, lie)()
    code, result, _ = vouchrl("export", RUN, "--out", "model")
    assert code == 1 and "does not verify" in result["error"] and not Path("model").exists()
    with caplog.at_level(logging.WARNING, "vouchrl"):
        recipes.api.evaluate(recipes.write(), model=RUN)
    assert "not the one that its run sealed" in caplog.text


def test_export_refuses_what_plain_verify_fails():
    liars.held_out_rows_in_training()
    assert "training tasks too" in vouchrl("export", RUN, "--out", "model")[1]["error"]


def test_a_named_model_inside_the_run_shows_nothing(monkeypatch):
    liars.tuned_start()
    shutil.copytree(RUN / "start", RUN / "maker/model")
    forge(
        RUN,
        plan=lambda p: (p["model"].update(source="maker/model"), p["recorded"].update({"model.source": "maker/model"})),
    )
    monkeypatch.chdir(RUN)
    assert statuses(verify(".", full=True))["start"] == "inconclusive"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: forge(RUN, lambda step, _: [row.update(batch=10**12) for row in step.episodes]),
        lambda: (
            (RUN / "inputs/train.jsonl").unlink(),
            forge(RUN, plan=lambda p: p["env"].update(training_tasks=10**12)),
        ),
        lambda: ([file.write_text('{"model": 1}') for file in RUN.glob("*/tokenizer.json")], forge(RUN)),
        lambda: ((RUN / "checkpoint-2/adapter_model.safetensors").write_text("no tensors"), forge(RUN)),
    ],
    ids=["batch", "count", "tokenizer", "weights"],
)
def test_a_malformed_run_gets_a_verdict_and_it_is_not_pass(spoil):
    liars.recipe()
    shutil.rmtree("project")
    spoil()
    assert verify(RUN, full=True)["verdict"] in ("fail", "inconclusive")


def test_an_adapter_is_exported_without_its_base_model(caplog):
    shutil.copytree(tiny.folder(), "base")
    liars.recipe(model=str(Path("base").absolute()))
    with caplog.at_level(logging.WARNING, "vouchrl"):
        recipes.api.evaluate("project/recipe.toml", model=RUN)
    shutil.rmtree("base")
    assert vouchrl("export", RUN, "--out", "model")[0] == 0 and "sealed" not in caplog.text


def test_spot_checks_replay_spans_that_the_verifier_draws(monkeypatch):
    liars.foreign_gradient(1.0, [7], max_steps=10, save_steps=1)
    monkeypatch.setattr("random.SystemRandom", lambda luck=random.Random(0): luck)  # noqa: B008
    results = [verify(RUN, spot=3) for _ in range(8)]
    for result in results:
        spans = result["spot"]["spans"]
        assert (result["verdict"], len(spans)) == ("fail" if [7, 7] in spans else "pass", 3), result["claims"]
    assert {result["verdict"] for result in results} == {"pass", "fail"}
    passed = next(result for result in results if result["verdict"] == "pass")
    is_last_drawn = [10, 10] in passed["spot"]["spans"]
    assert statuses(passed)["model"] == ("holds" if is_last_drawn else "not_checked")
    assert passed["replayed_steps"] == 3 and "30% if 1" in str(passed["not_checked"])
    assert [(one["forged"], round(one["caught"], 3)) for one in passed["spot"]["chances"]] == [
        (1, 0.3),
        (3, 0.708),
        (5, 0.917),
    ]


@pytest.mark.parametrize(
    ("settings", "spans"),
    [
        ({"steps_per_generation": 2, "per_device_train_batch_size": 4}, [[1, 2], [3, 4], [5, 6]]),
        ({"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 2, "save_steps": 3}, [[1, 3], [4, 6]]),
        ({"save_only_model": True}, [[1, 6]]),
    ],
    ids=["inside-a-batch", "synced-reference", "no-optimiser"],
)
def test_a_span_begins_only_where_a_checkpoint_has_all_that_it_needs(settings, spans, monkeypatch):
    sealed.train(RUN, **{"save_steps": 1} | settings)
    assert verify(RUN, spot=99)["spot"]["spans"] == spans
    monkeypatch.setattr("random.SystemRandom.sample", lambda _, every, count: every[-1:])
    result = verify(RUN, spot=1)
    assert (result["verdict"], result["unseen"]["weights"]) == ("pass", 0), result["claims"]


@pytest.mark.parametrize("options", [{"spot": 0}, {"spot": 1, "replay": 1}, {"full": True, "replay": 2}], ids=str)
def test_options_that_do_not_go_together(options):
    with pytest.raises(InputError, match=r"--spot|--replay"):
        verify(".", **options)


@pytest.mark.parametrize(("count", "seed"), [(2, 0), (7, 42), (1001, 2**32 - 1)])
def test_the_order_of_tasks_is_that_of_trls_sampler(count, seed):
    settings = twins.config(per_device_train_batch_size=8, seed=seed).to_dict()
    order, sampler = (
        TaskOrder({"grpo": settings, "bound": {}}, count),
        trl.trainer.utils.RepeatSampler(range(count), 1, 2, seed=seed),
    )
    expected = [row for _ in range(3) for row in sampler]
    assert [row for batch in range(len(expected) // 2) for row in order.rows(batch)] == expected


def test_a_ledger_read_on_all_cores_gives_the_same_findings(monkeypatch):
    sealed.train(RUN, max_steps=12, save_steps=12)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})

    def both():
        alone = verify(RUN)
        with monkeypatch.context() as patch:
            patch.setattr(step_checks, "_BYTES_PER_JOB", 1)
            assert verify(RUN) == alone
        return alone["first_bad_step"]

    assert both() is None
    forge(RUN, lambda step, _: step.number == 9 and step.episodes[2].update(advantage=5.0))
    assert both() == 9
    forge(RUN, lambda step, _: step.number == 5 and step.episodes[2].update(scores=None))
    assert both() == 5


@pytest.mark.parametrize(
    "encode", [base64.b64encode, base64.urlsafe_b64encode, lambda b: base64.urlsafe_b64encode(b).rstrip(b"=")]
)
def test_an_envelope_that_others_have_signed_too_is_the_same_record(encode):
    sealed.train(RUN, max_steps=1)
    before = verify(RUN)
    envelope = Envelope.from_dict(json.loads((RUN / "record.json").read_text()))
    envelope.sign(CryptoSigner.generate_ed25519())
    saved = envelope.to_dict()
    saved["signatures"].reverse()
    for owner, key in [(saved, "payload"), *((signature, "sig") for signature in saved["signatures"])]:
        owner[key] = encode(base64.b64decode(owner[key])).decode()
    (RUN / "record.json").write_text(json.dumps(saved, indent=2))
    assert verify(RUN) == before and before["verdict"] == "pass"
    saved["signatures"].pop()
    (RUN / "record.json").write_text(json.dumps(saved))
    assert failing(verify(RUN)) == ["files"]


@pytest.fixture
def first_release():
    with tarfile.open(Path(__file__).with_name("stored") / "formats-1.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("run", ["run", "ranks"])
def test_the_first_releases_runs_get_every_check_that_their_files_allow(first_release, run):
    result = verify(run, full=True, model="model")
    unmade = {"signer", "held_out_tasks", "held_out_scores", "audit"}
    assert statuses(result) == {name: "not_checked" if name in unmade else "holds" for name in NAMES}


@pytest.mark.parametrize(
    ("claims", "edits"),
    [
        (["settings"], {"plan": lambda plan: plan["bound"].update({"grpo.learning_rate": 0.5})}),
        (["tasks"], {"change": lambda step, _: step.episodes[0].update(seed=1)}),
        (["text"], {"change": lambda step, _: step.episodes[0]["prompt_ids"].insert(0, 9)}),
        (["samples"], {"change": lambda step, _: step.episodes[0]["logprobs"].reverse()}),
        (["updates"], {"change": lambda step, _: step.line.update(grad_norm=1.001 * step.line["grad_norm"])}),
        (
            ["settings", "advantages"],
            {"plan": lambda p: p.update(own_advantages=True), "change": lambda s, _: s.episodes[0].update(advantage=3)},
        ),
    ],
)
def test_the_first_releases_runs_are_held_to_their_claims_too(first_release, claims, edits):
    forge(Path("run"), **edits)
    assert failing(verify("run", full=True, model="model")) == claims
