"""The behaviour that we rely on in TRL and transformers, and what happens on other versions of them."""

import dataclasses
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import recipes
import sealed
import trl

import vouchrl
from vouchrl import selfcheck
from vouchrl.runs.plans import across_versions
from vouchrl.train import compat
from vouchrl.train.recipe import settings
from vouchrl.train.trl import config_fields, internals
from vouchrl.verify import verify


def test_the_tests_run_on_an_end_of_the_supported_range():
    end = 0 if os.environ.get("TEST_OLDEST_VERSIONS") else 1
    assert {name: compat.minor(version(name)) for name in compat.SUPPORTED} == {
        name: ends[end] for name, ends in compat.SUPPORTED.items()
    }


def test_every_setting_of_trl_is_sorted_for_resume_and_replay():
    assert [f.name for f in dataclasses.fields(trl.GRPOConfig) if f.init and not config_fields.is_known(f.name)] == []


def test_a_new_setting_is_not_known_by_how_its_name_begins():
    assert not any(map(config_fields.is_known, ["log_prob_floor", "do_clip_advantages", "vllm_ratio_floor"]))


def test_the_check_looks_for_every_private_method_that_we_override():
    own = [name for name in vars(vouchrl.GRPOTrainer) if name[0] == "_" != name[1]]
    assert {name for name in own if callable(getattr(trl.GRPOTrainer, name, None))} == set(internals.OVERRIDDEN)


def test_the_behaviour_that_we_rely_on_holds(tmp_path):
    selfcheck.check(tmp_path)
    assert verify(tmp_path / "resumed")["verdict"] == "pass"


def scaled_advantages(self, inputs, original=trl.GRPOTrainer._generate_and_score_completions):
    batch = original(self, inputs)
    return {**batch, "advantages": batch["advantages"] * 1.1}


def with_hidden_state(self, model, inputs, original=trl.GRPOTrainer._compute_loss):
    """A loss that depends on something which no checkpoint holds."""
    self.calls = getattr(self, "calls", -1) + 1
    return original(self, model, inputs) * (1 + self.calls // 2 / 100)


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("_generate_and_score_completions", scaled_advantages, "our updates differ"),
        ("_compute_loss", with_hidden_state, "a resumed run differs"),
        ("_generate_single_turn", None, "no longer has _generate_single_turn"),
    ],
)
def test_the_check_notices_a_trl_that_behaves_otherwise(name, method, message, monkeypatch, tmp_path):
    monkeypatch.setattr(trl.GRPOTrainer, name, method) if method else monkeypatch.delattr(trl.GRPOTrainer, name)
    with pytest.raises(vouchrl.CheckFailed, match=message):
        selfcheck.check(tmp_path)


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Pretend that these versions are installed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def install(**versions):
        compat._checked.cache_clear()
        monkeypatch.setattr(compat, "version", lambda name: versions.get(name) or version(name))

    yield install
    compat._checked.cache_clear()


def test_an_older_version_is_refused_by_name(installed):
    installed(transformers="5.21.1")
    with pytest.raises(vouchrl.InputError, match=r"transformers 5\.21\.1 is not supported.*transformers==5\.27"):
        _ = vouchrl.GRPOTrainer


def test_a_newer_version_is_checked_once_and_warned_of(installed, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "2")  # the check must not wait for other ranks
    installed(trl="1.99.0")
    with caplog.at_level(logging.WARNING, "vouchrl"):
        assert compat.require_supported()["num_generations"] == 8
        monkeypatch.setattr(sys, "executable", "/bin/false")
        installed(trl="1.99.0")
        assert issubclass(vouchrl.GRPOTrainer, trl.GRPOTrainer)
    assert caplog.text.count("trl 1.99.0 is newer than this vouchrl was tested on") == 2
    installed(trl="1.99.1")
    with pytest.raises(vouchrl.InputError, match=r"trl 1\.99\.1 is not supported"):
        _ = vouchrl.GRPOTrainer


def test_a_newer_version_that_fails_the_check_is_refused_by_name(installed, monkeypatch):
    Path("site/trl").mkdir(parents=True)
    Path("site/trl/__init__.py").write_text("raise ImportError('GRPOTrainer has moved')")
    Path("site/torch.py").touch()  # so that the check comes to TRL at once
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    installed(trl="2.0.0")
    with pytest.raises(vouchrl.InputError, match=r"trl 2\.0\.0 is not supported.*has moved.*trl==1\.20"):
        _ = vouchrl.GRPOTrainer
    assert not Path("cache").exists()


@pytest.fixture
def add_setting(monkeypatch):
    """Gives TRL a new setting, `loss_scale`, that changes its loss."""

    def add():
        @dataclasses.dataclass
        class GRPOConfig(trl.GRPOConfig):
            loss_scale: float = 1.0

        def scaled(self, model, inputs, original=trl.GRPOTrainer._compute_loss):
            return original(self, model, inputs) * self.args.loss_scale

        GRPOConfig.__module__, GRPOConfig.__qualname__ = "trl", "GRPOConfig"  # it is pickled into checkpoints
        monkeypatch.setattr(trl, "GRPOConfig", GRPOConfig)
        monkeypatch.setattr(settings, "GRPOConfig", GRPOConfig)
        monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", scaled)
        monkeypatch.setattr(internals, "_LIBRARIES", (*internals._LIBRARIES, __name__))  # as if TRL had written it

    return add


def test_a_setting_that_trl_adds_does_not_block_an_old_runs_resume(add_setting):
    sealed.train("unbroken")
    sealed.train("run", how={"stop_after_step": 2})
    add_setting()
    with pytest.raises(vouchrl.InputError, match=r"grpo\.loss_scale"):
        sealed.train("run", loss_scale=2.0)
    sealed.train("run")
    assert sealed.outcome("run") == sealed.outcome("unbroken") and verify("run", replay="all")["verdict"] == "pass"


def test_a_setting_that_trl_adds_is_not_ignored(add_setting, monkeypatch):
    add_setting()
    trainer = sealed.train("run", loss_scale=2.0, max_steps=2)
    assert "'loss_scale' is newer" in trainer.fast_paths.packed_loss.reason
    assert "grpo.loss_scale is newer" in recipes.train(recipes.write(), "grpo.loss_scale=2.0", out="other")[1]["error"]
    for _ in ("where TRL has the setting", "where it has not"):
        result = verify("run", replay="all")
        assert result["verdict"] == "inconclusive" and "loss_scale" in result["undecided"][0]
        monkeypatch.setattr(trl, "GRPOConfig", trl.GRPOConfig.__base__)


def test_a_setting_that_trl_drops_blocks_a_resume_only_if_it_was_on():
    old, new, defaults = {"grpo.a": 1, "grpo.off": False, "grpo.on": True}, {"grpo.a": 1}, {"grpo.a": [0]}
    assert across_versions(old, new, defaults) == {"grpo.a": 1, "grpo.off": False}


@pytest.mark.parametrize("by_sequence", [False, True])
def test_a_replay_that_differs_is_excused_only_where_trls_loss_has_changed(by_sequence, monkeypatch):
    sealed.train("run", max_steps=2, beta=0.1, importance_sampling_level="sequence" if by_sequence else "token")
    sealed.forge(Path("run"), lambda step, plan: step.line.update(grad_norm=3 * step.line["grad_norm"]))
    assert verify("run", replay="all")["verdict"] == "fail"
    sealed.forge(Path("run"), plan=lambda plan: plan["recorded"].update({"package.trl": "1.18.0"}))
    assert verify("run", replay="all")["verdict"] == ("inconclusive" if by_sequence else "fail")
    monkeypatch.setattr("vouchrl.train.compat.version", lambda name: "1.99.0" if name == "trl" else version(name))
    monkeypatch.setattr("vouchrl.train.compat._checked", lambda *_: {})
    result = verify("run", replay="all")
    assert result["verdict"] == "inconclusive" and "the run used trl 1.18.0" in result["undecided"][0]
