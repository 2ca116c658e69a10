"""What a script may do to the trainer behind its back: wrap `generate`, change the temperature, turn a path off."""

import functools
import json
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import recipes
import sealed
import tiny
import torch
import trl
import twins
from transformers import AutoTokenizer, TrainerCallback

import vouchrl
from vouchrl.core.episode import Environment
from vouchrl.train.fast.paths import FastPaths
from vouchrl.train.recipe.environment_trainer import environment_trainer
from vouchrl.verify import verify


def step_lines(run):
    return [json.loads(line) for line in Path(run, "ledger/steps.jsonl").read_text().splitlines()]


def banning(generate):
    """`generate`, such that it samples token 70 alone."""
    others = [token for token in range(tiny.VOCABULARY) if token != 70]
    return lambda *args, **kwargs: generate(*args, **kwargs, suppress_tokens=others)


def wrap_on_the_model(model, _):
    model.generate = functools.wraps(model.generate)(banning(model.generate))


def wrap_inside_the_adapter(model, _):
    wrap_on_the_model(model.get_base_model(), _)


def bind_a_method(model, _):
    model.generate = types.MethodType(banning(type(model).generate), model)


def replace_by_a_mock(model, _):
    model.generate = mock.Mock(side_effect=banning(model.generate))


def patch_the_class(model, monkeypatch):
    monkeypatch.setattr(kind := type(model.get_base_model()), "generate", banning(kind.generate))


@pytest.mark.parametrize(
    "change", [wrap_on_the_model, wrap_inside_the_adapter, bind_a_method, replace_by_a_mock, patch_the_class]
)
def test_a_wrapped_or_replaced_generate_is_called(change, monkeypatch):
    trainer = sealed.trainer("run", adapter={}, max_steps=1)
    assert trainer.fast_paths.sampler.enabled
    change(trainer.model, monkeypatch)
    trainer.train()
    assert {token for episode in trainer.episodes for token in episode.completion_ids} == {70}
    assert "wrapped or replaced" in trainer.fast_paths.sampler.reason and trainer.fast_paths.packed_loss.enabled


class AtStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def test_a_generate_that_is_wrapped_midway_is_recorded_and_the_run_replays():
    trainer = sealed.trainer("run", max_steps=3)
    trainer.add_callback(AtStep(2, lambda: wrap_on_the_model(trainer.model, None)))
    trainer.train()
    assert [line.get("sampling") for line in step_lines("run")] == [None, None, {"own_sampler": False}]
    assert verify("run", replay="all")["verdict"] == "pass"


def cooled(out, kind=None, **settings):
    """A trainer whose sampling turns all but greedy after step 2."""
    trainer = sealed.trainer(out, kind=kind, **settings)
    trainer.add_callback(AtStep(2, lambda: setattr(trainer.generation_config, "temperature", 1e-4)))
    return trainer


def test_a_temperature_that_a_callback_sets_is_followed_recorded_resumed_and_replayed():
    (trainer := cooled("unbroken")).train()
    assert len({tuple(episode.completion_ids) for episode in trainer.episodes}) == 2  # one for each group
    assert trainer.checks.logprobs and trainer.fast_paths.sampler.enabled
    recorded = [(line["format"], line.get("sampling")) for line in step_lines("unbroken")]
    assert recorded == [(1, None)] * 2 + [(2, {"temperature": 1e-4})] * 4
    for stop in (2, 4):
        cooled(f"run-{stop}").train(stop_after_step=stop)
        cooled(f"run-{stop}").train()
        assert sealed.outcome(f"run-{stop}") == sealed.outcome("unbroken")
    assert verify("run-4", regrade=True, replay="all")["verdict"] == "pass"


def lowering(out, hook, name="temperature", **settings):
    """A trainer whose callback lowers a generation setting at each `hook`. An epoch has three steps."""
    trainer = sealed.trainer(out, **settings)
    config = trainer.generation_config

    def lower(*_, **__):
        setattr(config, name, np.float64(getattr(config, name)) * 0.8)

    trainer.add_callback(type("Lower", (TrainerCallback,), {hook: lower})())
    return trainer


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end", "on_log"])
def test_a_resume_is_exact_whichever_hook_changes_the_temperature(hook):
    lowering("unbroken", hook).train()
    for stop in (2, 3):
        lowering(f"run-{stop}", hook).train(stop_after_step=stop)
        lowering(f"run-{stop}", hook).train()
        assert sealed.outcome(f"run-{stop}") == sealed.outcome("unbroken")
    assert step_lines("unbroken")[-1]["sampling"]["temperature"] < 1


@pytest.mark.parametrize("hook", ["on_save", "on_epoch_end"])
def test_a_change_that_comes_too_late_for_its_checkpoint_is_warned_of(hook, caplog):
    lowering("run", hook, "top_p").train()
    assert caplog.text.count("so a resume from it would miss that") == 1 and "after checkpoint-3" in caplog.text


def test_the_same_trainer_goes_back_to_an_earlier_checkpoints_settings():
    trainer = sealed.trainer("run", save_steps=2)
    changes = {"temperature": 0.3, "eos_token_id": list(range(2, 259, 2))}
    trainer.add_callback(AtStep(4, lambda: vars(trainer.generation_config).update(changes)))
    trainer.train()
    first = sealed.outcome("run")
    trainer.train("run/checkpoint-2")
    assert sealed.outcome("run") == first and [line.get("sampling") for line in step_lines("run")][3:5] == [
        None,
        changes,
    ]


def test_a_fault_does_not_cut_a_callback_off_from_the_settings(no_pauses):
    def fails_at_first(trainer_state, **keywords):
        assert trainer_state.global_step != 2 or Path("mended").exists()
        return sealed.varied(**keywords)

    trainer = lowering("run", "on_step_begin", rewards=fails_at_first)
    with pytest.raises(vouchrl.Fault):
        trainer.train()
    Path("mended").touch()
    trainer.train()
    lowering("unbroken", "on_step_begin", rewards=fails_at_first).train()
    assert sealed.outcome("run") == sealed.outcome("unbroken")


def test_a_temperature_that_the_loss_never_took_does_not_mislead_replay():
    trainer = sealed.trainer("run", max_steps=2)
    trainer.args.temperature = 0.5
    trainer.train()
    assert verify("run", replay="all")["verdict"] == "pass"


def test_a_subclass_may_set_what_the_first_release_let_it_set():
    class Mine(vouchrl.GRPOTrainer):
        def _prepare_inputs(self, generation_batch):
            self.record = self.outcome = self.generation_settings = self.saved_state = self._callback = "mine"
            return super()._prepare_inputs(generation_batch=generation_batch)

    trainer = sealed.train("run", kind=Mine, max_steps=1)
    assert trainer.outcome["status"] == "finished" and trainer.record.kind == "run"


@pytest.mark.parametrize("owners", [["generation_config"], ["generation_config", "args", None], ["args"], [None]])
def test_a_changed_temperature_gives_stocks_gradient(owners):
    """Scripts set it on the generation settings, the arguments or the trainer, and TRL reads each somewhere else."""

    def build(kind, **settings):
        def cool():
            for name in owners:
                (getattr(trainer, name) if name else trainer).temperature = 0.5

        trainer = twins.build(kind, tiny.folder(), sealed.varied, max_steps=2, max_completion_length=6, **settings)
        trainer.add_callback(AtStep(1, cool))
        return trainer

    ours, batches = build(vouchrl.GRPOTrainer, optim="sgd"), []
    for step in (1, 2):
        ours.add_callback(AtStep(step, lambda: batches.append(ours.episodes)))
    ours.train()

    def rollout(prompts, trainer):
        episodes = batches.pop(0)
        return {part: [getattr(e, part) for e in episodes] for part in ("prompt_ids", "completion_ids", "logprobs")}

    (stock := build(trl.GRPOTrainer, optim="sgd", rollout=rollout)).train()
    assert twins.distance(ours.watch.gradients[1], stock.watch.gradients[1]) < 1e-4


@pytest.mark.parametrize("name", FastPaths._fields)
def test_each_fast_path_has_a_switch(name):
    def run(out, stop=None, **switches):
        trainer = sealed.trainer(out, max_steps=2, gradient_accumulation_steps=2, per_device_train_batch_size=4)
        trainer.set_fast_paths(**switches)
        trainer.train(stop_after_step=stop)
        return trainer.fast_paths

    paths = run("run", 1, **{name: False})
    off = {name, "skipping", "regrouping"} if name == "packed_loss" else {name}
    assert {one for one, path in paths._asdict().items() if not path.enabled} == off
    with pytest.raises(vouchrl.InputError, match=f"fast_paths.{name}"):
        run("run")
    run("run", **{name: False})
    assert verify("run", replay="all")["verdict"] == "pass"


def test_a_switch_is_refused_unless_it_is_a_bool_and_comes_before_the_run():
    trainer = sealed.trainer("run")
    with pytest.raises(vouchrl.InputError, match="must be True or False"):
        trainer.set_fast_paths(sampler="off")
    trainer.add_callback(AtStep(1, lambda: trainer.set_fast_paths(sampler=False)))
    with pytest.raises(vouchrl.InputError, match="cannot be called during train"):
        trainer.train()


def test_with_every_fast_path_off_it_samples_and_trains_as_stock_does():
    weights = []
    for kind in (trl.GRPOTrainer, vouchrl.GRPOTrainer):
        trainer = sealed.trainer(kind.__module__, kind=kind, max_steps=3, steps_per_generation=2)
        if kind is vouchrl.GRPOTrainer:
            trainer.set_fast_paths(**dict.fromkeys(FastPaths._fields, False))
        trainer.train()
        weights.append(trainer.watch.weights)
    assert torch.equal(weights[0][-1], weights[1][-1]) and not torch.equal(weights[0][0], weights[0][-1])


def test_a_recipe_has_the_switches_too():
    recipe = recipes.write()
    code, result, _ = recipes.train(recipe, "fast_paths.sampler=false")
    assert code == 0 and result["fast_paths"]["sampler"] == {"on": False, "reason": "the fast path is turned off"}
    code, result, _ = recipes.train(recipe, "fast_paths.sampling=false", out="other")
    assert code == 2 and "no fast path 'sampling'" in result["error"]


class TwoScores(Environment):
    conversational, training_tasks, held_out_tasks = False, 24, 0

    def __init__(self):
        self.reward_names = ["first", "second"]

    def play(self, episodes, policy):
        for episode in episodes:
            policy.begin(episode, f"task {episode.task}")
        policy.reply(episodes)
        for episode in episodes:
            episode.scores = {
                "first": first([episode.completion_ids])[0],
                "second": second([episode.completion_ids])[0],
            }


def first(completion_ids, **_):
    return [None if ids[0] % 4 == 0 else sum(ids) % 97 / 97 for ids in completion_ids]


def second(completion_ids, **_):
    return [None if ids[0] % 2 == 0 else ids[-1] / 7 for ids in completion_ids]


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_an_environments_batch_has_stocks_advantages_and_metrics(scale, aggregation):
    settings = {"scale_rewards": scale, "multi_objective_aggregation": aggregation, "reward_weights": [1.0, 0.3]}
    settings |= {"generation_kwargs": {"eos_token_id": list(range(2, 259, 9))}}
    tokenizer = AutoTokenizer.from_pretrained(tiny.folder())
    ours = environment_trainer(tiny.folder(), TwoScores(), 99, twins.config(**settings), processing_class=tokenizer)
    ours.train()
    parts = {part: [getattr(e, part) for e in ours.episodes] for part in ("prompt_ids", "completion_ids", "logprobs")}
    stock = twins.build(trl.GRPOTrainer, tiny.folder(), [first, second], rollout=lambda *_: parts, **settings)
    stock.train()
    assert [episode.advantage for episode in ours.episodes] == list(stock._logs["advantages"])
    logged, expected = ours.state.log_history[0], stock.state.log_history[0]
    for key in expected.keys() - {"step_time"}:
        assert logged[key] == pytest.approx(expected[key], rel=5e-3, abs=1e-6), key
