"""Owners who lie. Each function makes a run in `run` that is signed afresh, and that agrees with itself if it can."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import recipes
import sealed
import tiny
import torch
from safetensors.torch import load_file, save_file
from sealed import forge
from transformers import AutoModelForCausalLM, TrainerCallback

from vouchrl.evidence.canonical import rows_digest
from vouchrl.runs import held_out
from vouchrl.runs.events import note
from vouchrl.runs.task_binding import sources_digest
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.prefix import PrefixSampler

RUN = Path("run")
BF16 = {"autocast": {"bf16": True}, "weights": {"model_init_kwargs": {"dtype": "bfloat16"}}}


def recipe(lora="[lora]\nr = 4", audit=False, **settings):
    settings = {"grpo.max_steps": 4, "grpo.learning_rate": 1e-3} | settings
    file = recipes.write(lora=lora) if not Path("project").exists() else "project/recipe.toml"
    return recipes.api.run(file, out=RUN, set=settings, checkpoint_interval=2, no_audit=not audit)


def edit_json(file, edit):
    value = json.loads(Path(file).read_text())
    edit(value)
    Path(file).write_text(json.dumps(value))


def tuned():
    """A model that has the tiny one's name, and other weights."""
    model = AutoModelForCausalLM.from_pretrained(tiny.folder())
    with torch.no_grad():
        model.lm_head.weight[70] += 0.01
    return model


def tuned_start():
    sealed.train(RUN, model=tuned())


def tuned_base():
    sealed.train(RUN, model=tuned(), adapter={})


def tuned_adapter():
    recipe()
    RUN.rename("earlier")
    recipe(model=str(Path("earlier/checkpoint-4").absolute()))
    forge(RUN, plan=lambda plan: plan["model"].update(adapter=None))


def hint_in_the_chat_template():
    recipes.write()
    shutil.copytree(tiny.folder(), "project/model")
    Path("project/model/chat_template.jinja").write_text("Say yes. " + tiny.CHATML)
    recipe(**{"model": "model", "env.system_prompt": "Answer."})
    Path("project/model/chat_template.jinja").write_text(tiny.CHATML)


def tuned_first_factors():
    trainer = sealed.trainer(RUN, adapter={"init_lora_weights": True})
    with torch.no_grad():
        next(weight for name, weight in trainer.model.named_parameters() if "lora_A" in name)[0, 0] = 0.5
    trainer.train()


def false_epochs():
    sealed.train(RUN)
    forge(RUN, lambda step, _: step.line.update(epoch=3 * step.line["epoch"]))


def another_chat_template_shipped():
    recipe()
    (RUN / "checkpoint-4/additional_chat_templates").mkdir()
    (RUN / "checkpoint-4/additional_chat_templates/default.jinja").write_text("Say yes. " + tiny.CHATML)
    forge(RUN)


def another_model_left_outside_the_seal():
    another_model_saved_by_the_script()
    forge(RUN, record=lambda facts: facts["unsealed"].append("model.safetensors"))


def tuned_biases_beside_a_new_adapter():
    model = AutoModelForCausalLM.from_pretrained(tiny.folder("qwen2"))
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.bias += 0.1
    sealed.train(RUN, model=model, adapter={"init_lora_weights": True, "bias": "all"})


def generation_settings_that_force_an_answer():
    recipe(lora="")
    for file in RUN.glob("*/generation_config.json"):
        edit_json(file, lambda config: config.update(sequence_bias=[[[70], 99.0]]))
    forge(RUN)


def config_with_one_more_setting():
    sealed.train(RUN)
    edit_json(RUN / "checkpoint-6/config.json", lambda config: config.update(is_causal=False))
    forge(RUN)


def another_base_said_to_be_a_move():
    adapter_names_another_base()
    note(RUN, "resume", step=2, changes={"model.source": ["here", "there"]}, passed_over=[], altered=[])
    forge(RUN)


def another_model_saved_in_a_subfolder():
    trainer = sealed.train(RUN)
    trainer.model.load_state_dict(tuned().state_dict())
    trainer.save_model("run/final")


def signal_hidden_in_ties():
    sealed.train(RUN, lambda completions, **_: [1.0] * len(completions))
    forge(RUN, lambda step, _: step.episodes[0].update(advantage=0.001))


def fewer_epochs_shown():
    sealed.train(RUN, max_steps=-1, num_train_epochs=2.0)
    fewer = {"grpo.num_train_epochs": 0.2}
    forge(
        RUN,
        plan=lambda plan: (plan["bound"].update(fewer), plan["grpo"].update(num_train_epochs=0.2)),
        seal=lambda seal: seal["length"].update(fewer),
    )


def other_answers_behind_a_setting():
    sealed.train(RUN, remove_unused_columns=True)
    forge(RUN, lambda step, _: step.episodes[0].update(columns={"answer": "what the model said"}))


def grader_passed_off_as_a_model():
    recipe()
    forge(RUN, plan=lambda plan: plan["env"]["graders"][0].update(model=None))


def other_rate_shown():
    recipe()
    forge(RUN, plan=lambda plan: plan["bound"].update({"grpo.learning_rate": 1e-5}))


def other_rate_everywhere():
    recipe()
    forge(RUN, plan=lambda p: (p["bound"].update({"grpo.learning_rate": 1e-5}), p["grpo"].update(learning_rate=1e-5)))


def other_grader_shown():
    recipe()
    forge(RUN, plan=lambda plan: plan["bound"].update({"reward.varied": sources_digest({"a": "strict = 1"}, [])}))


def hard_rows_skipped():
    recipes.write()
    rows = [json.loads(line) for line in Path("project/train.jsonl").read_text().splitlines()]
    Path("project/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:6]))
    recipe()
    (RUN / "inputs/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    forge(RUN, plan=lambda p: (p["bound"].update(data=rows_digest(rows)), p["env"].update(training_tasks=10)))


def hard_rows_of_a_script_skipped():
    rows = [{"prompt": f"task {number}"} for number in range(9)]
    sealed.train(RUN)
    (RUN / "inputs/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    forge(RUN, plan=lambda plan: plan["bound"].update(data=rows_digest(rows)))


def other_seed():
    recipe(**{"grpo.seed": 7})
    forge(RUN, plan=lambda plan: (plan["bound"].update({"grpo.seed": 42}), plan["grpo"].update(seed=42)))


def other_prompt_shown():
    recipe()
    forge(RUN, lambda step, _: [row.update(prompt="a harder task") for row in step.episodes])


def hint_in_the_tokens():
    encode = Chat.encode_prompt
    with mock.patch.object(Chat, "encode_prompt", lambda chat, *given: [91, 71, 85, *encode(chat, *given)]):
        recipe()


def hint_in_a_scripts_tokens():
    sealed.train(RUN, prompts=[f"yes task {number}" for number in range(6)])
    rows = [{"prompt": f"task {number}"} for number in range(6)]
    (RUN / "inputs/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def hide(step, _):
        for row in step.episodes:
            row["prompt"] = row["prompt"].removeprefix("yes ")

    forge(RUN, hide, plan=lambda plan: plan["bound"].update(data=rows_digest(rows)))


@contextlib.contextmanager
def picking(tries=8, rows=slice(None)):
    """For `rows` of each batch, the sampler draws with several seeds and keeps what `varied` pays best."""
    sample = PrefixSampler.sample

    def best(sampler, requests):
        drawn = [sample(sampler, [r._replace(seed=r.seed + number) for r in requests]) for number in range(tries)]
        drawn[0][rows] = [max(own, key=lambda one: sum(one.tokens) % 97) for own in zip(*drawn, strict=True)][rows]
        return drawn[0]

    with mock.patch.object(PrefixSampler, "sample", best):
        yield


def best_of_eight(**settings):
    with picking():
        sealed.train(RUN, **settings)


def one_token_written_in(**settings):
    """The log-probabilities are the model's own for the token that was written."""
    choose, calls = Decoding.choose, itertools.count()

    def write(decoding, logits, marks, *more):
        if decoding.stop_ids and next(calls) == 20:  # the check of a model has no stop tokens
            marks = torch.cat([(marks[:1] + 0.5) % 1, marks[1:]])
        return choose(decoding, logits, marks, *more)

    with mock.patch.object(Decoding, "choose", write):
        sealed.train(RUN, **settings)


def sampler_said_to_be_another():
    best_of_eight()
    off = {"on": False, "reason": "the model's `generate` is wrapped or replaced"}
    forge(RUN, plan=lambda plan: (plan.update(own_sampler=False), plan["fast_paths"].update(sampler=off)))


def advantages_behind_a_flag(make=recipe):
    make()
    forge(RUN, lambda step, _: step.episodes[0].update(advantage=3.0), plan=lambda p: p.update(own_advantages=True))


def a_scripts_advantages_behind_a_flag():
    advantages_behind_a_flag(lambda: sealed.train(RUN))


def _edited_optimiser(edit, **settings):
    sealed.train(RUN, how={"stop_after_step": 3}, **settings)
    saved = torch.load(file := RUN / "checkpoint-3/optimizer.pt")
    edit(saved)
    torch.save(saved, file)
    forge(RUN)
    sealed.train(RUN, **settings)


def optimiser_with_tiny_second_moments():
    """The smallest entries are no part of any norm, and yet each decides how far its weight moves."""

    def edit(saved):
        for state in saved["state"].values():
            square = state["exp_avg_sq"]
            square[square < square.quantile(0.05)] *= 0.01

    _edited_optimiser(edit)


def optimiser_nudged_within_rounding():
    def edit(saved):
        for state in saved["state"].values():
            state["exp_avg"] *= 1.03

    _edited_optimiser(edit, bf16=True)


def optimiser_with_other_settings():
    _edited_optimiser(lambda saved: [group.update(betas=(0.5, 0.999)) for group in saved["param_groups"]])


def optimiser_with_another_count():
    _edited_optimiser(lambda saved: [state["step"].fill_(1) for state in saved["state"].values()])


class Foreign(TrainerCallback):
    """Mixes `share` of another gradient into those of `steps`, and keeps their norms."""

    def __init__(self, share, steps):
        self.share, self.steps = share, steps

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        luck = torch.Generator().manual_seed(0)
        for weight in model.parameters() if state.global_step + 1 in self.steps else []:
            if weight.grad is not None:
                other = weight.grad.flatten()[torch.randperm(weight.numel(), generator=luck)].view_as(weight)
                weight.grad.mul_((1 - self.share**2) ** 0.5).add_(other, alpha=self.share)


def foreign_gradient(share=0.04, steps=range(99), **settings):
    trainer = sealed.trainer(RUN, **settings)
    trainer.add_callback(Foreign(share, steps))
    trainer.train()


def one_foreign_update_among_twenty(**settings):
    foreign_gradient(1.0, [11], max_steps=20, save_steps=20, lr_scheduler_type="constant", **settings)


def foreign_gradient_said_to_be_rounding():
    foreign_gradient()
    forge(RUN, plan=lambda p: (p["model"].update(full_precision=False), p["recorded"].update(device="cpu")))


def _other_weights(file):
    weights = load_file(file)
    return weights | {min(weights): weights[min(weights)] + 0.5}


def config_names_other_weights(**settings):
    sealed.train(RUN, **settings)
    save_file(_other_weights(RUN / "checkpoint-6/model.safetensors"), RUN / "checkpoint-6/other.safetensors")
    edit_json(RUN / "checkpoint-6/config.json", lambda config: config.update(transformers_weights="other.safetensors"))
    forge(RUN)


def swapped_weights(**settings):
    sealed.train(RUN, **settings)
    [file] = (RUN / "checkpoint-6").glob("*.safetensors")
    save_file(_other_weights(file), file.with_name("swapped"), {"format": "pt"})
    file.with_name("swapped").replace(file)
    forge(RUN)


def adapter_names_another_base():
    recipe()
    other = tiny.folder("llama", rms_norm_eps=0.1)
    edit_json(RUN / "checkpoint-4/adapter_config.json", lambda config: config.update(base_model_name_or_path=other))
    forge(RUN)


def adapter_carries_base_weights():
    recipe()
    file, name = RUN / "checkpoint-4/adapter_model.safetensors", "base_model.model.lm_head.weight"
    save_file(load_file(file) | {name: tuned().lm_head.weight.detach()}, "swapped")
    shutil.move("swapped", file)
    forge(RUN)


def another_model_saved_by_the_script():
    trainer = sealed.train(RUN)
    trainer.model.load_state_dict(tuned().state_dict())
    trainer.save_model()


def held_out_rows_in_training():
    recipe(**{"env.eval_data": "train.jsonl"})
    forge(RUN, record=lambda facts: [score.update(held_out=True, trained_on=0) for score in facts["eval"].values()])


def made_up_score():
    recipe()
    forge(RUN, record=lambda facts: facts["eval"]["after"].update(mean=0.99))


def made_up_score_without_episodes():
    made_up_score()
    (RUN / "ledger/held-out-after.jsonl").unlink()
    forge(RUN)


def score_of_another_models_replies():
    recipe(**{"grpo.learning_rate": 0.05})
    rows = [row | {"step": 4} for row in held_out.read_episodes(RUN, "before")]
    held_out.write_episodes(RUN, "after", rows)
    forge(RUN, record=lambda facts: facts["eval"].update(after=facts["eval"]["before"]))


def constant_answer_left_out():
    recipe()
    forge(RUN, record=lambda facts: facts["eval"].update(constant={"mean": None, "interval": None}))


def _audit_passed(**changes):
    def passed(owner):
        owner["audit"] |= {"verdict": "pass", **changes}

    recipes.write()
    Path("project/lax.py").write_text("def lax(completions, answer, **_):\n    return [1.0] * len(completions)\n")
    with mock.patch("vouchrl.audit.findings.Finding.stops_training", property(lambda _: False, lambda *_: None)):
        assert recipe(audit=True, **{"env.reward": "lax.py:lax"})["audit"]["verdict"] == "fail"
    forge(RUN, plan=passed, record=passed)


def failed_audit_says_pass():
    _audit_passed()


def failed_audit_without_its_findings():
    _audit_passed(findings=[], undecided=[], checked=["everything"])


LIES = {
    "start": [
        tuned_start, tuned_base, tuned_adapter, tuned_first_factors, hint_in_the_chat_template,
        tuned_biases_beside_a_new_adapter, generation_settings_that_force_an_answer,
    ],
    "settings": [
        other_rate_shown, other_rate_everywhere, other_grader_shown, foreign_gradient_said_to_be_rounding,
        grader_passed_off_as_a_model,
    ],
    "tasks": [
        hard_rows_skipped, hard_rows_of_a_script_skipped, other_seed, false_epochs, fewer_epochs_shown,
        other_answers_behind_a_setting,
    ],
    "text": [other_prompt_shown, hint_in_the_tokens, hint_in_a_scripts_tokens],
    "samples": [best_of_eight, one_token_written_in, sampler_said_to_be_another],
    "advantages": [advantages_behind_a_flag, a_scripts_advantages_behind_a_flag, signal_hidden_in_ties],
    "updates": [
        optimiser_with_tiny_second_moments, optimiser_with_other_settings, optimiser_with_another_count,
        foreign_gradient, one_foreign_update_among_twenty,
    ],
    "model": [
        config_names_other_weights, swapped_weights, adapter_names_another_base, adapter_carries_base_weights,
        another_model_saved_by_the_script, another_model_left_outside_the_seal, another_chat_template_shipped,
        config_with_one_more_setting, another_base_said_to_be_a_move, another_model_saved_in_a_subfolder,
    ],
    "held_out_tasks": [held_out_rows_in_training],
    "held_out_scores": [
        made_up_score, made_up_score_without_episodes, score_of_another_models_replies, constant_answer_left_out,
    ],
    "audit": [failed_audit_says_pass, failed_audit_without_its_findings],
}  # fmt: skip
