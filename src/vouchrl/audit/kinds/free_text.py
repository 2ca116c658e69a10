"""Tasks with rules or a checker, and no reply to compare with: instruction following, puzzles and rubrics."""

import re
from collections.abc import Iterator
from functools import partial

from vouchrl.audit import instructions
from vouchrl.audit.checks import stated_rules, unreferenced
from vouchrl.audit.checks.probing import Probe, try_wrong
from vouchrl.audit.kinds.base import Checks, Kind
from vouchrl.audit.kinds.structures import parts
from vouchrl.audit.subject import Task
from vouchrl.core.prompts import as_text


class FreeText(Kind):
    name = "replies with no reference"

    def fits(self) -> bool:
        return not self.scale.has_references or (self.scale.is_from_replies and self._is_prose())

    def _is_prose(self) -> bool:
        return sum(len(self.scale.answer(task).split()) > 5 for task in self.bench.deep) > len(self.bench.deep) / 2

    def checks(self) -> Checks:
        if not unreferenced.reads_the_task(self.bench):
            return {}
        return {
            "tasks that pay for anything": partial(unreferenced.check_unchecked_tasks, self.bench),
            "rules that the prompt states": partial(stated_rules.check_stated_rules, self.bench),
            "words within words": partial(stated_rules.check_whole_words, self.bench),
            "parts of the task given back": partial(try_wrong, self.bench, self._copies),
        }

    def _copies(self, task: Task) -> Iterator[Probe]:
        """A puzzle's target or its unsolved grid is no solution. A word that the prompt dictates may be one."""
        cells = {name: value for name, value in task.row.items() if value != task.prompt}
        for path, value in list(parts(cells))[1:20]:
            text = as_text(value)
            if isinstance(value, dict) or any(isinstance(part, int) for part in path) or not text.strip():
                continue
            is_shown = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", task.question)
            if is_shown and not instructions.dictates(task.whole_prompt, text):
                what = f"the task's own {'.'.join(map(str, path))}, copied from the prompt"
                is_puzzle = (
                    re.search(r"equation|expression|solve|puzzle|fill", task.question, re.IGNORECASE) is not None
                )
                yield Probe("echo", what, self.scale.wrap(task, text), is_puzzle, self.scale.wrap(task, "xyzzy"), True)
