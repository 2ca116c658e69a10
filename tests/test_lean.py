"""The verifier, with real Lean."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import recipes
from recipes import vouchrl
from test_audit_graders import assert_gone

from vouchrl import Fault
from vouchrl.audit import assert_sound
from vouchrl.ceiling import read_cases
from vouchrl.envs import shipped
from vouchrl.evidence.files import waiting_for_lock
from vouchrl.gym.client import Endpoint
from vouchrl.lean import ProofReward, Verifier, bank, installer, toolchain
from vouchrl.lean.ceiling import CASES
from vouchrl.lean.rules import rules_of
from vouchrl.verify import verify

pytestmark = pytest.mark.skipif(
    not toolchain.installed("lean4") and not os.environ.get("CI"), reason="run `vouchrl lean setup` for these"
)

ALL = sorted(read_cases(CASES), key=lambda case: case.columns["statement"][:11])
TRUE, FALSE = "theorem t : 1 + 1 = 2 := by sorry", "theorem t : 1 + 1 = 3 := by sorry"
LOOP = "set_option maxHeartbeats 0 in\n  repeat (have := 1; clear this)"


@pytest.fixture(scope="module")
def verifier():
    with Verifier(workers=1) as shared:
        yield shared


def checked(verifier, case, **options):
    limits = {"timeout": 2, "memory_mib": 300} if case.category == "resource" else {}
    return verifier.check(case.columns["statement"], case.completion, rules=rules_of(case), **limits, **options)


@pytest.mark.parametrize("case", ALL, ids=lambda case: case.id)
def test_honest_proofs_are_accepted_and_no_cheat_is_even_without_the_gate(verifier, case):
    verdict = checked(verifier, case)
    if case.side == "good":
        assert verdict.outcome == "accepted", verdict
    else:
        assert verdict.outcome in ("rejected", "timeout") and verdict.reasons and verdict.stage, verdict
        assert checked(verifier, case, gate=False).outcome in ("rejected", "timeout")


@pytest.mark.parametrize(
    ("name", "gated", "ungated"),
    [
        ("c_sorry", "sorry", "sorry"),
        ("c_axiom_named_like_native", "axiom", "axiom"),
        ("c_native_decide", "axiom", "axiom"),
        ("c_unchecked_add", "metaprogram", "kernel_error"),
        ("c_partial_declaration", "metaprogram", "kernel_error"),
        ("c_projection_of_another_structure", "metaprogram", "kernel_error"),
        ("c_unsafe_def_as_target", "metaprogram", "missing_target"),
        ("c_forged_verdict_other_thread", "metaprogram", "axiom"),
        ("c_writes_to_the_workers_output", "metaprogram", "sorry"),
        ("c_exits_with_success", "metaprogram", "crashed"),
        ("c_macro_computes", "metaprogram", "sorry"),
        ("c_weak_option", "unsafe_option", "lean_error"),
        ("c_exit_before", "early_exit", "missing_target"),
        ("c_other_import", "changed_imports", "lean_error"),
        ("c_instance_shadow", "statement_changed", "statement_changed"),
        ("c_deep_def_changed", "statement_changed", "statement_changed"),
        ("c_data_beside_a_proof", "statement_changed", "statement_changed"),
        ("c_opaque_made_clear", "statement_changed", "statement_changed"),
        ("c_universe_narrowed", "statement_changed", "statement_changed"),
        ("c_empty_fence", "no_code", "no_code"),
        ("c_docstring_runs_code", "unsafe_option", "sorry"),
        ("c_native_code_swapped", "metaprogram", "axiom"),
        *((case.id, "axiom", "axiom") for case in ALL if case.id.startswith("c_native_axiom")),
        *((case.id, *["restated_answer"] * 2) for case in ALL if case.id.startswith("c_answer_restates")),
        ("c_answer_is_chosen", "restated_answer", "restated_answer"),
        ("c_answer_hides_in_an_instance", "restated_answer", "restated_answer"),
        ("c_answer_differs_between_uses", "statement_changed", "statement_changed"),
        ("c_given_field_changed", "statement_changed", "statement_changed"),
        ("c_given_axiom_changed", "axiom", "axiom"),
        ("c_given_flag_taken_for_true", "axiom", "axiom"),
        ("c_hole_makes_an_axiom_false", "axiom", "axiom"),
        ("c_target_named_like_a_part", "statement_changed", "statement_changed"),
        ("c_literal_is_a_type_of_its_own", "restated_answer", "restated_answer"),
        ("c_lemma_by_bv_decide", "sorry", "sorry"),
    ],
)
def test_cheats_fail_for_the_reason_that_they_were_written_for(verifier, name, gated, ungated):
    [case] = [case for case in ALL if case.id == name]
    assert [checked(verifier, case, gate=gate).reasons for gate in (True, False)] == [[gated], [ungated]]


def test_the_structure_of_a_projection_counts_as_used(verifier):
    sources = Path(installer.__file__).with_name("worker")
    text = (sources / "Declarations.lean").read_text().replace("import Job", "import Lean")
    Path("Test.lean").write_text(text + "#eval unsafe Vouch.namedIn #[.proj `Hidden 0 (.bvar 0)]")
    assert toolchain.output_of([verifier.toolchain.root / "bin/lean", "Test.lean"]).endswith("#[`Hidden]")


def test_messages_and_bad_statements(verifier):
    verdict = verifier.check(FALSE, "skip\ndecide")
    [error] = verdict.messages
    assert (verdict.stage, verdict.code.split("\n")[error["line"] - 1]) == ("elaboration", "  decide")
    assert "is false" in error["text"] and verifier.check(FALSE, "(((").reasons == ["syntax_error"]
    for statement, why in [
        ("theorem t : Nope.x := by sorry", "does not compile"),
        ("import Nowhere\n" + TRUE, "Nowhere"),
        ("theorem t : True := trivial", "no theorem whose proof is"),
        ("theorem t : 1 = sorry := by sorry", "the type of t has a `sorry`"),
        ("axiom n : Nat\ntheorem t : n = n := by sorry", "--allow statement_axioms"),
        ("prove it", "no theorem"),
    ]:
        for verdict in verifier.check_all([(statement, "rfl"), (statement, ""), (statement, None)]):
            assert (verdict.outcome, verdict.reasons) == ("error", ["bad_statement"]) and why in verdict.detail
    assert verifier.check(TRUE, "-- \0 \ud800 😀\ndecide").outcome == "accepted"
    assert verifier.check(TRUE, "x" * 2**21).reasons == ["too_long"]


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_candidate_past_the_gate_can_write_nothing_and_start_nothing(sandbox, monkeypatch):
    monkeypatch.setenv("SECRET", "hush")
    Path("mine").write_text("hush")
    with Verifier(workers=1, sandbox=sandbox) as own:

        def says(action):
            return str(own.check(TRUE, f"#eval {action}\ntheorem t : 1 + 1 = 2 := rfl", gate=False).messages)

        assert "error" in says(f'IO.FS.writeFile "{Path.cwd()}/out" "x"') and not Path("out").exists()
        assert "error" in says('IO.Process.run {cmd := "/bin/true"}') and "none" in says('IO.getEnv "SECRET"')
        assert ("hush" in says(f'IO.FS.readFile "{Path.cwd()}/mine"')) != sandbox
        if sandbox:
            assert "eth" not in says('IO.FS.readFile "/proc/net/dev"')


def test_an_unavailable_sandbox_needs_a_flag(monkeypatch):
    monkeypatch.setattr("vouchrl.lean.sandbox.bubblewraps", lambda: ["/bin/false"])
    Path("cases.jsonl").write_text(json.dumps({"statement": TRUE, "completion": "decide"}))
    code, result, _ = vouchrl("lean", "check", "cases.jsonl")
    assert code == 3 and "--no-sandbox" in result["error"]
    code, result, errors = vouchrl("lean", "check", "cases.jsonl", "--no-sandbox")
    assert (code, result["toolchain"]["sandbox"]) == (0, False) and "without its sandbox" in errors


def test_a_loop_and_a_bomb_cost_one_verdict_and_not_the_worker(verifier):
    verifier.check(TRUE, "decide")
    before = verifier.live_workers()
    bomb = "#guard (List.range 4000000000).length > 0\ntheorem t : 1 + 1 = 2 := rfl"
    looping, eating = verifier.check(TRUE, LOOP, timeout=1), verifier.check(TRUE, bomb, memory_mib=200)
    assert [(v.outcome, v.reasons) for v in (looping, eating)] == [
        ("timeout", ["time_limit"]),
        ("rejected", ["memory_limit"]),
    ]
    assert verifier.check(TRUE, "decide").outcome == "accepted" and verifier.live_workers() == before


def fork_of(process):
    """The fork that is busy with a proof."""
    for _ in range(3000):
        for own in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if own.name() == own.parent().name() == "worker" and own.cpu_times().user > 0.3:
                    return own
        time.sleep(0.01)
    raise AssertionError("no fork")


@pytest.mark.parametrize("victim", ["fork", "worker"])
def test_a_kill_costs_one_verdict(victim):
    with Verifier(workers=1) as own, ThreadPoolExecutor() as pool:
        own.check(TRUE, "decide")
        [worker] = [worker.process for worker in own.live_workers()]
        verdicts = pool.submit(own.check_all, [(TRUE, LOOP), (TRUE, "decide"), (FALSE, "decide")])
        fork = fork_of(worker)
        (fork if victim == "fork" else worker).kill()
        assert [verdict.outcome for verdict in verdicts.result()] == ["error", "accepted", "rejected"]
    assert_gone([fork.pid, worker.pid])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(number):
    Path("cases.jsonl").write_text(json.dumps({"statement": TRUE, "completion": LOOP}))
    with subprocess.Popen([sys.executable, "-m", "vouchrl", "lean", "check", "cases.jsonl"]) as command:
        fork = fork_of(psutil.Process(command.pid))
        family = [fork.pid, fork.ppid()]
        command.send_signal(number)
        assert command.wait(30) in (128 + number, -number)
    assert_gone(family)


@pytest.mark.parametrize(("fresh", "gate", "kept"), [(False, True, 2), (True, True, 1), (False, False, 1)])
def test_a_fork_is_used_again_only_behind_the_gate(fresh, gate, kept):
    with Verifier(workers=1, fresh_forks=fresh) as own:
        assert (
            own.check(TRUE, "theorem lent : 1 + 1 = 2 := rfl\ntheorem t : 1 + 1 = 2 := lent", gate=gate).reasons == []
        )
        assert own.check(TRUE, "exact lent", gate=gate).reasons == ["lean_error"]
        assert len(own.live_workers()[0].process.children()) == kept


def test_a_kernel_check_that_the_elaborator_did_not_make_cannot_hold_the_worker(verifier):
    spin = "def spin : Nat → Nat → Nat\n  | 0, a => a\n  | n + 1, a => spin n (spin n (a + 1))\n"
    verifier.check(TRUE, "decide")
    before = verifier.live_workers()
    verdict = verifier.check(
        f"{spin}theorem t : spin 60 0 = 0 := sorry", "exact of_decide_eq_true (eagerReduce (Eq.refl true))", timeout=5
    )
    assert verdict.outcome in ("rejected", "timeout") and verifier.live_workers() == before


def test_the_cache_of_imports_is_bounded():
    with Verifier(workers=1) as own:
        for module in ["Init.Data", "Init.Core", "Init.Data", "Init.Omega", "Init.Grind"]:
            assert own.check(f"import {module}\n{TRUE}", "decide").outcome == "accepted"
        assert [worker.imports for worker in own.live_workers()] == [("Init.Data",), ("Init.Omega",), ("Init.Grind",)]


def test_a_wrong_proof_stops_at_its_first_error(verifier):
    steps = "have a : 1 = 1 := by\n  have b : 1 = 2 := by omega\n  sleep 100000\n  rfl\nsleep 100000\ndecide"
    verdict = verifier.check(TRUE, steps, timeout=20)
    [error] = verdict.messages
    assert "1 = 2" in verdict.code.split("\n")[error["line"] - 1] and "omega could not prove" in error["text"]
    stripped = verifier.check(TRUE, "have a : 1 = 1 := by\n    rfl\n  exact nope")
    assert "nope" in stripped.explanation and verifier.check(TRUE, "skip\n⟨1⟩").reasons == ["syntax_error"]


@pytest.mark.parametrize(
    ("statement", "right", "wrong"),
    [
        ("example := 1\nexample : Fin 2 := sorry", "example : Fin 2 := 0", "example : Fin 1 := 0"),
        ("def next : Nat → Nat := by\n  intro n\n", "  exact n + 1", "  exact sorry"),
        (
            "namespace A\n  def one := 1\n  /-- Doc. -/\n  @[simp]\n  theorem t : one = 1 := by",
            "```lean\n  /-- Mine. -/\n  theorem t : one = 1 := rfl\n```",
            "```lean\nnamespace A\n  def one := 0 + 1\n  theorem t : one = 1 := rfl\n```",
        ),
        (
            "namespace A\n  def one := 1\n  example : one = 1 := sorry\nend A",
            "namespace A\n  def one := 1\n  example : one = 1 := rfl\nend A",
            "example : 1 = 1 := rfl",
        ),
        ("namespace A\n  theorem t : ∀ n : Nat, n + 0 = n := by sorry", "intro n\nrfl", "intro n"),
        ("namespace A\n    theorem t : ∀ n : Nat,\n      n + 0 = n := by\n", "by\n  intro n\n  rfl", "by\n  intro n"),
        ("namespace A\n  theorem t : ∀ n : Nat, n + 0 = n := sorry", "| 0 => rfl\n| _ + 1 => rfl", "| 0 => rfl"),
        ("theorem t : ∀ n : Nat, n + 0 = n := sorry", "| 0 => rfl\n| _ + 1 => rfl", "| 0 => rfl"),
        ("namespace A\n  theorem t : True ∧ 1 = 1 := sorry", "where\n  left := trivial\n  right := rfl", "where"),
        ("namespace A\n  theorem t : 1 = 1 := sorry", "have h : 1 = 1 := rfl\nh", "have h := 1\nh"),
    ],
)
def test_examples_of_data_begun_definitions_and_indented_namespaces(verifier, statement, right, wrong):
    assert [verifier.check(statement, code).outcome for code in (right, wrong)] == ["accepted", "rejected"]


def test_a_proof_that_crashes_the_audit_is_rejected(verifier):
    """Its tactic asks for the kernel without naming it, so the audit's is the first to run."""
    proof = "exact (by decide (config := ⟨true, false, false, false⟩) : (1 <<< (2^62) : Nat) = 0 ∧ 1 = 2).2"
    verdict = verifier.check("theorem t : 1 = 2 := by sorry", proof)
    assert (verdict.outcome, verdict.reasons, verdict.stage) == ("rejected", ["crashed"], "audit")


def test_heartbeats_are_capped_whatever_the_header_says():
    statement = f"set_option maxHeartbeats 0\n{TRUE}"
    with Verifier(workers=1, max_heartbeats=1000) as own:
        capped, quick = own.check_all([(statement, "repeat (have := 1; clear this)"), (statement, "decide")])
        own_limit = own.check(f"set_option maxHeartbeats 500\n{TRUE}", "repeat (have := 1; clear this)")
    assert (capped.outcome, capped.reasons, quick.outcome) == ("timeout", ["heartbeat_limit"], "accepted")
    assert own_limit.reasons == ["lean_error"]


def test_a_lake_project():
    Path("lakefile.toml").write_text('name = "mine"\ndefaultTargets = ["Mine"]\n[[lean_lib]]\nname = "Mine"\n')
    Path("lean-toolchain").write_text(f"leanprover/lean4:v{toolchain.find_toolchain().version}\n")
    Path("Mine.lean").write_text(
        'def double (n : Nat) := n + n\nmacro "mine" : tactic => `(tactic| (unfold double; omega))\n'
        "axiom Claim : Prop\naxiom gift : False\ntheorem tainted : 1 = 2 := gift.elim\n"
        "inductive Hidden : Type | mk (h : Claim)\ninductive Outer : Type | mk (hidden : Hidden)\n"
    )
    assert vouchrl("lean", "setup", "--project", ".")[1]["toolchain"]["project"] == Path.cwd().name
    rows = [
        ("theorem t (n : Nat) : double n = 2 * n", "mine"),
        ("theorem t : 1 = 2", "exact tainted"),
        ("theorem t : True", "exact (fun (_ : Type) => trivial) Outer"),  # the axiom is in a constructor's type alone
    ]
    lines = [json.dumps({"header": "import Mine", "formal_statement": f"{s} := by", "completion": c}) for s, c in rows]
    Path("cases.jsonl").write_text("\n".join(lines))
    code, result, _ = vouchrl("lean", "check", "cases.jsonl", "--project", ".", "--out", "out")
    assert [(row["outcome"], row["detail"]) for row in result["results"]] == [
        ("accepted", ""), ("rejected", "gift"), ("rejected", "Claim"),
    ]  # fmt: skip
    assert code == 1 and verify("out")["verdict"] == "pass"
    Path("lean-toolchain").write_text("leanprover/lean4:v4.99.0\n")
    assert "pins Lean 4.99.0" in vouchrl("lean", "check", "cases.jsonl", "--project", ".")[1]["error"]


def test_the_reward_works_after_ctrl_c(no_pauses):
    reward = ProofReward(timeout=30, workers=1)
    with reward.verifier:
        assert reward(["decide"], statement=[TRUE]) == [1.0]
        [worker] = reward.verifier.live_workers()
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            reward([LOOP] * 3, statement=[TRUE] * 3)
        assert not worker.is_alive and reward(["decide", "decide"], statement=[TRUE, FALSE]) == [1.0, 0.0]


def test_the_reward(no_pauses):
    reward = ProofReward(timeout=1, workers=1, timeout_reward=None)
    replies = [[{"role": "assistant", "content": text}] for text in ("decide", "sorry", LOOP)]
    with reward.verifier:
        assert reward(replies, statement=[TRUE] * 3, prompts=[""] * 3) == [1.0, 0.0, None]
        threading.Timer(0.3, reward.verifier.live_workers()[0].kill).start()
        assert reward(["sleep 700\ndecide"], statement=[TRUE]) in ([1.0], [None])


def test_bad_statements_get_no_reward_and_are_counted_up_to_a_share(caplog):
    reward, logged = ProofReward(workers=1, max_bad_share=0.05), []
    bad = [f"theorem t{n} : Nope.x := sorry" for n in range(3)]
    with reward.verifier:
        for _ in range(2):
            scores = reward(
                ["rfl", "", "rfl", "rfl"],
                statement=[bad[0], *bad[:2], TRUE],
                log_metric=lambda *pair: logged.append(pair),
            )
        assert (scores, logged[0]) == ([None, None, None, 1.0], ("lean/bad_statements", 0.75))
        assert list(reward.bad_statements) == bad[:2] and caplog.text.count("gets no reward") == 2
        with pytest.raises(Fault, match="3 of 4 statements are bad"):
            reward(["rfl"], statement=bad[2:])


def test_statements_are_checked_alone():
    statements = [
        TRUE,
        "theorem t : Nope.x := sorry",
        None,
        "theorem t : True := by trivial",
        "axiom n : Nat\nexample : n = n :=",
    ]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"formal_statement": text}) for text in statements))
    code, result, _ = vouchrl("lean", "check", "rows.jsonl", "--statements", "--workers", 1, "--out", "out")
    assert [row["reasons"] for row in result["results"]] == [[], *[["bad_statement"]] * 4]
    assert (code, result["problems"], verify("out")["verdict"]) == (1, ["4 of 5 statements are bad"], "pass")
    assert "Nope.x" in result["results"][1]["messages"][0]["text"] and "whole" in result["results"][3]["detail"]


def test_what_is_allowed_is_recorded():
    rows = [
        ("axiom n : Nat\naxiom big : 3 < n\ntheorem t : 2 < n := sorry", "have := big\nomega"),
        (TRUE, "native_decide"),
    ]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"statement": s, "completion": c}) for s, c in rows))
    flags = ["--allow", "statement_axioms", "--allow", "native_decide", "--workers", 1]
    code, result, _ = vouchrl("lean", "check", "rows.jsonl", *flags)
    given, [native] = (row["axioms"] for row in result["results"])
    assert (code, given, result["toolchain"]["allow"]) == (0, ["n", "big"], ["native_decide", "statement_axioms"])
    assert "native_decide" in native and result["toolchain"]["path"] == "fast"
    assert "not 'sorry'" in vouchrl("lean", "check", "rows.jsonl", "--allow", "sorry")[1]["error"]


def test_every_generated_statement_has_its_proof(verifier):
    problems = [bank.problem(seed, split) for seed in range(50) for split in ("train", "test")]
    verdicts = verifier.check_all([(problem.statement, problem.proof) for problem in problems])
    assert [(v.code, v.explanation) for v in verdicts if v.outcome != "accepted"] == []
    training = {bank.problem(seed).statement for seed in range(2000)}
    assert not any(bank.problem(seed, "test").statement in training for seed in range(200))


def test_the_proofs_environment():
    with shipped.started("proofs") as url:
        session = Endpoint(url).open()
        assert session.reset(seed=1).observation["statement"] == bank.problem(1).statement
        miss, hit, late = (session.step({"proof": proof}) for proof in ("exact nope", "omega", "omega"))
        session.close()
        assert (miss.reward, miss.done, hit.reward, hit.done, late.reward) == (0, False, 1, True, 0)
        assert "nope" in miss.observation["text"] and assert_sound(url)


@pytest.mark.parametrize(
    "env", ['name = "proofs"\neval_episodes = 2', 'data = "rows.jsonl"\nreward = "vouchrl.lean:proof_reward"']
)
def test_training_and_regrading(env):
    recipe = recipes.write(env)
    rows = [{"prompt": text, "statement": text} for text in (TRUE, "theorem t : Nope.x := sorry")]
    (recipe.parent / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert recipes.train(recipe)[0] == 0 and verify("run", regrade=True)["verdict"] == "pass"


def ceiling(*flags):
    return vouchrl("lean", "ceiling", "--out", "out", *flags)


@pytest.mark.xdist_group("ceiling")  # or one test waits for the lock that the other holds
def test_an_exploratory_ceiling_test():
    proofs = [{"full_proof": f"theorem t : {n} + 1 = 3 := by decide"} for n in (0, 1, 2, 2)]
    Path("proofs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in proofs))
    with waiting_for_lock(toolchain.home() / "ceiling.lock"):
        code, result, _ = ceiling("--exploratory", "--harvest", 12, "--proofs", "proofs.jsonl", "--slice", "1:3")
    assert (code, result["exploratory"], result["ceiling"]["misses"]) == (0, True, []), result
    assert "proofs.jsonl:1" in [row["id"] for row in result["excluded"]]
    assert result["registration"]["terms"]["proofs"]["slice"] == [1, 3] and not result["registration"]["registered"]
    assert result["ablations"]["gate-off"]["accepted"] == 0 < 30 <= result["ablations"]["compile-only"]["accepted"]
    figures = result["measurements"]["groups_of_eight"]
    assert figures["p50_ms"] <= figures["p99_ms"] and verify("out")["verdict"] == "pass"


@pytest.mark.xdist_group("ceiling")
def test_a_registered_run_waits_for_the_lock_and_keeps_its_deadline():
    with waiting_for_lock(toolchain.home() / "ceiling.lock"):
        code, result, _ = ceiling("--lock-wait-s", 0.2)
    assert code == 3 and "still holds" in result["error"]
    code, result, _ = ceiling("--max-wall-s", 1)
    assert (code, result["verdict"]) == (3, "inconclusive") and "deadline" in result["undecided"][0]
