"""`vouchrl.GRPOTrainer` as a drop-in, and the checks of each step."""

import inspect
import logging
import math
import sys

import pytest
import tiny
import torch
import trl
import twins
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, PrinterCallback
from trl.chat_template_utils import qwen2_5_chat_template

import vouchrl
from vouchrl.train.samplers.decoding import Decoding


def varied(completion_ids, **_):
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def ours(rewards=varied, model=None, **settings):
    return twins.build(vouchrl.GRPOTrainer, model or tiny.folder(), rewards, **{"max_completion_length": 8, **settings})


def test_it_takes_what_trl_takes():
    assert issubclass(vouchrl.GRPOTrainer, trl.GRPOTrainer)
    assert inspect.signature(vouchrl.GRPOTrainer) == inspect.signature(trl.GRPOTrainer)


def test_no_telemetry(monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(sys.modules["trl.trainer.base_trainer"], "send_telemetry", lambda **report: sent.append(report))
    ours()
    assert not sent
    twins.build(trl.GRPOTrainer, tiny.folder(), varied)
    assert sent


def test_what_it_sampled_gives_stock_the_same_gradient_and_metrics():
    def half_dull(prompts, completion_ids, **_):
        return [0.0 if int(p[5:]) % 2 else score for p, score in zip(prompts, varied(completion_ids), strict=True)]

    trainer = ours(half_dull, per_device_train_batch_size=8, gradient_accumulation_steps=3)
    trainer.train()
    episodes = trainer.episodes
    assert trainer.checks.logprobs and trainer.checks.logprobs_not_checked["no advantage, so no forward pass"]

    def replay(prompts, _):
        assert prompts == [episode.prompt for episode in episodes]
        parts = {part: [getattr(e, part) for e in episodes] for part in ("prompt_ids", "completion_ids")}
        return {**parts, "logprobs": None}

    stock = twins.build(
        trl.GRPOTrainer, tiny.folder(), half_dull, rollout=replay, per_device_train_batch_size=8,
        gradient_accumulation_steps=3,
    )  # fmt: skip
    stock.train()
    assert twins.distance(trainer.watch.gradients[0], stock.watch.gradients[0]) < 1e-4
    logged, expected = trainer.state.log_history[0], stock.state.log_history[0]
    for key in expected.keys() - {"step_time"}:
        assert logged[key] == pytest.approx(expected[key], rel=5e-3, abs=1e-6), key


def test_a_step_exposes_its_episodes_by_micro_batch():
    trainer = ours([varied, varied], per_device_train_batch_size=4, gradient_accumulation_steps=3, max_steps=2)
    trainer.train()
    assert [[e.id for e in batch] for batch in trainer.micro_batches] == [
        [f"1/{group}/{sample}" for sample in range(4)] for group in range(3)
    ]
    for episode in trainer.episodes:
        [score] = varied([episode.completion_ids])
        assert episode.scores == pytest.approx({"varied": score, "varied_2": score})
    assert trainer.checks.episodes == 24 and trainer.checks.largest_logprob_gap < 1e-4


def test_a_batch_without_advantage_runs_one_token():
    trainer, counts = ours(lambda completions, **_: [1.0] * len(completions)), []
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: counts.append(inputs[0].numel()) if torch.is_grad_enabled() else None
    )
    trainer.train()
    assert counts == [1] and not trainer.watch.gradients[0].any()


def test_sampling_follows_the_seed_and_not_the_global_random_state():
    def noisy(**keywords):
        torch.seed()
        return varied(**keywords)

    tokens = []
    for grader, seed in [(varied, 1), (noisy, 1), (varied, 2)]:
        trainer = ours(grader, max_steps=2, seed=seed, shuffle_dataset=False)
        trainer.train()
        tokens.append([episode.completion_ids for episode in trainer.episodes])
    assert tokens[0] == tokens[1] != tokens[2]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 3, "top_p": 0.9, "temperature": 0.6, "repetition_penalty": 1.3},
        {"bf16": True, "peft": twins.lora(), "activation_checkpointing": True},
        {"bf16": True},
        {"model_init_kwargs": {"dtype": "bfloat16"}, "peft": twins.lora(), "cast_lm_head_to_fp32": True},
        {"num_iterations": 2, "max_steps": 3},
        {"mask_truncated_completions": True, "generation_kwargs": {"eos_token_id": [0, 2], "max_new_tokens": 120}},
    ],
)
def test_log_probabilities_agree(settings):
    trainer = ours(**settings)
    trainer.train()
    assert trainer.checks.logprobs > 0 and trainer.watch.gradients[0].isfinite().all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"peft": twins.lora(lora_dropout=0.5), "disable_dropout": False}, "dropout is on"),
        ({"generation_kwargs": {"no_repeat_ngram_size": 2}}, "another sampler"),
    ],
)
def test_what_cannot_be_compared_is_recorded_as_not_checked(settings, reason):
    trainer = ours(**settings)
    trainer.train()
    [(recorded, count)] = trainer.checks.logprobs_not_checked.items()
    assert trainer.checks.logprobs == 0 and reason in recorded
    assert count == sum(len(episode.completion_ids) for episode in trainer.episodes)


def test_a_sampler_that_disagrees_fails_the_step(monkeypatch):
    monkeypatch.setattr(Decoding, "from_settings", lambda *_: Decoding(frozenset(), loss_temperature=1.2))
    trainer = ours()
    with pytest.raises(vouchrl.CheckFailed, match="disagree on the log-probabilities"):
        trainer.train()
    assert not trainer.watch.gradients


@pytest.mark.parametrize(
    ("key", "message"), [("completion_ids", "not those that were sampled"), ("tool_mask", "other than the policy's")]
)
def test_a_batch_changed_after_sampling_fails_the_step(key, message):
    class Careless(vouchrl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            batch[key][0, 2] += 1
            return batch

    trainer = twins.build(Careless, tiny.folder(), twins.reward(), rollout=twins.fixed_rollout(masked=True))
    with pytest.raises(vouchrl.CheckFailed, match=message):
        trainer.train()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o: o["env_mask"][1].pop(), "entries in its mask"),
        (lambda o: o["env_mask"][1].__setitem__(0, 5), "other than 0 and 1"),
        (lambda o: o.update(logprobs=[[99.0] * len(ids) for ids in o["completion_ids"]]), "above 0"),
        (lambda o: o["prompt_ids"].pop(), "11 prompts for a batch of 12"),
    ],
)
def test_a_malformed_rollout_is_refused(spoil, message):
    def rollout(prompts, trainer):
        spoil(output := twins.fixed_rollout()(prompts, trainer))
        return output

    with pytest.raises(vouchrl.CheckFailed, match=message):
        ours(rollout=rollout).train()


async def crashes_later(**_):
    raise OSError("judge is down")


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (lambda completions, **_: [math.nan] * len(completions), "returned nan"),
        (lambda completions, **_: [1e39] * len(completions), "finite number"),
        (lambda completions, **_: [1.0], "1 scores for 12"),
        (lambda **_: 1 / 0, "ZeroDivisionError"),
        (crashes_later, "judge is down"),
    ],
)
def test_a_faulty_grader_is_never_trained_on(grader, message, no_pauses):
    trainer = ours([varied, grader])
    with pytest.raises(vouchrl.Fault, match=f"{message}.*tried 3 times"):
        trainer.train()
    assert not trainer.watch.gradients


def test_a_grader_that_fails_once_is_tried_again_and_none_is_no_fault(no_pauses):
    calls = []

    def flaky(completions, log_metric, **_):
        calls.append(1)
        log_metric("try", len(calls))
        return [None if row % 2 else 1 / (len(calls) - 1) for row in range(len(completions))]

    trainer = ours([varied, flaky])
    trainer.train()
    assert [episode.scores["flaky"] for episode in trainer.episodes] == [1.0, None] * 6
    assert trainer.state.log_history[0]["try"] == 2 and trainer.reward_funcs == [varied, flaky]


def test_reward_models_evaluation_and_completion_logs(tmp_path):
    judge = AutoModelForSequenceClassification.from_pretrained(tiny.folder(), num_labels=1)
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"task {n}"}] for n in range(6)]})
    args = twins.config(
        output_dir=tmp_path, max_steps=2, steps_per_generation=2, eval_strategy="steps", eval_steps=1,
        per_device_eval_batch_size=8, log_completions=True, max_completion_length=4,
    )  # fmt: skip
    trainer = vouchrl.GRPOTrainer(tiny.folder(), judge, args, data, eval_dataset=data)
    trainer.train()
    assert sum("eval_reward" in entry for entry in trainer.state.log_history) == 2
    assert (tmp_path / "completions" / "completions_00002.parquet").exists()


def test_trls_tool_loop_runs_on_our_sampler(monkeypatch):
    def double(number: int) -> int:
        """Doubles.

        Args:
            number: Any.
        """
        return 2 * number

    # A random model writes no tool call, so every first reply is read as one.
    call = {"type": "function", "function": {"name": "double", "arguments": {"number": 4}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    monkeypatch.setattr(sys.modules["trl.trainer.grpo_trainer"], "parse_response", lambda *_, **__: dict(reply))
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"task {n}"}] for n in range(3)]})
    stops = list(range(2, 259, 5))
    args = twins.config(
        max_completion_length=300, max_tool_calling_iterations=1, generation_kwargs={"eos_token_id": stops}
    )
    tokenizer = tiny.tokenizer(qwen2_5_chat_template)
    trainer = vouchrl.GRPOTrainer(tiny.folder(), varied, args, data, processing_class=tokenizer, tools=[double])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert all(0 in episode.mask and episode.mask[-1] == 1 for episode in trainer.episodes)
    assert trainer.checks.logprobs == sum(sum(episode.mask) for episode in trainer.episodes)


def test_collapse_is_warned_of_once(caplog):
    others = [token for token in range(tiny.VOCABULARY) if token != 70]
    with caplog.at_level(logging.WARNING, "vouchrl"):
        ours(max_steps=12, max_completion_length=1).train()
        assert "collapsed" not in caplog.text
        ours(max_steps=12, max_completion_length=1, generation_kwargs={"suppress_tokens": others}).train()
    assert caplog.text.count("collapsed to one answer") == 1
