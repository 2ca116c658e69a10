"""Whether each episode's tokens are its text, by the run's own tokenizer. It needs no grader and no server."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vouchrl.core.errors import MALFORMED, InputError, described
from vouchrl.evidence.canonical import plain
from vouchrl.evidence.claims import Claim
from vouchrl.gym.actions import ActionSpace
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.ledger import Row, recorded_episode
from vouchrl.runs.plans import Plan, closes_turns_twice, has_own_rollout, overridden
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.recorded import mismatches, restarted


def run_chat(run: Path, plan: Plan) -> Chat:
    """With the tokenizer of the run's start, or else of a checkpoint, or else of the named model."""
    folders = [run / layout.START, *(run / layout.checkpoint_name(step) for step in layout.checkpoint_steps(run))]
    if folder := next((folder for folder in folders if folder.is_dir()), None):
        with as_sealed(folder) as sealed:
            tokenizer = AutoTokenizer.from_pretrained(sealed, trust_remote_code=False)
    else:
        tokenizer = AutoTokenizer.from_pretrained(plan["model"]["source"], trust_remote_code=False)
    options = plan["grpo"]["chat_template_kwargs"] or {}
    return Chat(tokenizer, plan["bound"]["model.stop_tokens"], options, closes_turns_twice(plan))


def check_text(batches: Iterable[list[Row]], plan: Plan, chat: Chat, claim: Claim) -> int:
    """Returns how many episodes agree. What a server said in them is for playing them again to check."""
    env, count = plan["env"], 0
    if has_own_rollout(plan):
        claim.cannot("the script's own rollout function, tools or environments wrote the episodes")
        return 0
    if env["kind"] == "server" and (not env["action_schema"] or ActionSpace.calls_mcp_tools(env["action_schema"])):
        return 0  # only playing them again shows which tools the prompts list
    tools = ActionSpace(env["action_schema"]).tools() if env.get("action_form") == "tools" else None
    for rows in batches:
        try:
            fault = (
                _script_fault(rows, plan, chat) if env["kind"] == "script" else _recipe_fault(rows, plan, chat, tools)
            )
        except (*MALFORMED, InputError) as error:
            fault = f"the episodes cannot be written as tokens ({described(error)})"
        if fault and (code := overridden(plan, "text")):
            claim.cannot(f"{code} made the tokens; at step {rows[0]['step']}, {fault}")
        elif fault:
            claim.problem(f"step {rows[0]['step']}: {fault}", rows[0]["step"] or None)
        if fault:
            break
        count += len(rows)
    return count


def _recipe_fault(rows: list[Row], plan: Plan, chat: Chat, tools: Any) -> str | None:
    episodes = list(map(recorded_episode, rows))
    policy, is_server = restarted(episodes, chat, plan["env"]["context"]), plan["env"]["kind"] == "server"
    for row, episode in zip(rows, episodes, strict=True):
        policy.begin(episode, row["prompt"], tools)
        policy.reply([episode])
        for answer in row["messages"][1::2] if is_server else []:
            episode.actions.append(None)
            policy.observe(episode, answer)
            policy.reply([episode])
        if is_server:
            episode.actions, episode.end = row["actions"], row["end"]
    return next((text for _, text in mismatches(rows, episodes)), None)


def _script_fault(rows: list[Row], plan: Plan, chat: Chat) -> str | None:
    """A script's prompts are encoded as TRL encodes them."""
    prompt, tokens = None, list[int]()
    for row in rows:
        if row["prompt"] != prompt:
            prompt, options = row["prompt"], plan["grpo"]["chat_template_kwargs"] or {}
            encoded = (
                chat.tokenizer(text=prompt)
                if isinstance(prompt, str)
                else chat.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True, **options)
            )
            tokens = list(encoded["input_ids"])
        if row["prompt_ids"] != tokens:
            return f"the tokens of the prompt of episode {row['id']} are not those of its text"
        reply = chat.decode_reply(row["completion_ids"], tokens, not isinstance(prompt, str), None)
        if row["messages"] != [plain(reply)]:
            return f"the reply of episode {row['id']} is not what its tokens say"
        if not all(row["mask"]) or (row["actions"], row["end"]) != ([], "done"):
            return f"episode {row['id']} has a mask, actions or an end that no single reply has"
    return None
