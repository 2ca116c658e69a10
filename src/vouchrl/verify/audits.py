"""The audit that a recipe's run began with, made again."""

from vouchrl.audit.findings import PROBES_VERSION
from vouchrl.core.errors import one_line
from vouchrl.envs.data import DataEnvironment
from vouchrl.evidence.claims import Claim
from vouchrl.gym.games import ServerEnvironment
from vouchrl.runs.advantages import weights_of
from vouchrl.train.recipe.data_tasks import audit_rows
from vouchrl.train.recipe.server_audit import audit_server
from vouchrl.verify.regrade import Cannot, Grading

_OF_THE_MACHINE = ("hang", "memory")


def audit_again(grading: Grading, claim: Claim, warnings: list[str]) -> None:
    environment, plan, stated = grading.environment, grading.plan, grading.plan["audit"]
    if isinstance(environment, ServerEnvironment):
        weights = weights_of(plan["grpo"], len(environment.reward_names))
        audit = audit_server(environment, grading.chat, weights, plan["env"])
    elif isinstance(environment, DataEnvironment):
        weights, form = weights_of(plan["grpo"], len(environment.graders)), plan["env"].get("answer_format")
        calls = stated.get("max_calls") and int(stated["max_calls"])
        audit = audit_rows(environment, grading.chat, weights, stated["answer_column"], form, None, calls)
    else:
        raise Cannot("the script made its own audit, whose code is not in the run")
    known = {finding["kind"] for finding in stated["findings"] if finding["severity"] == "fault"}
    missing = [f for f in audit.findings if f.severity == "fault" and f.kind not in _OF_THE_MACHINE]
    verdict = audit.as_json()["verdict"]
    if verdict != stated["verdict"] and stated.get("probes", 1) != PROBES_VERSION:
        # The run was honest by the probes of its time. It stands as one does whose audit was skipped.
        claim.not_made(f"it was made with other probes than those of this version, which say {verdict}")
        found = f": {missing[0].message}" if missing else ""
        warnings.append(f"the audit of the reward said {stated['verdict']}, and newer probes say {verdict}{found}")
    elif missing and not known:
        example = one_line(str(missing[0].example), 200)
        claim.problem(f"the audit says {stated['verdict']}, but it fails: {missing[0].message}, as with {example}")
    elif verdict != stated["verdict"]:
        claim.cannot(f"the audit said {stated['verdict']}, and now says {verdict}")
    else:
        claim.holds(f"the audit, made again, says {verdict} too")
