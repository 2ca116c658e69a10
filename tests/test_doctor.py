"""`vouchrl doctor --train`."""

import families
import pytest
from recipes import vouchrl

from vouchrl.cli.install import _describe_paths
from vouchrl.doctor import training
from vouchrl.train.fast import gather


@pytest.fixture(autouse=True)
def marks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: sorted(file.name.partition("-")[0] for file in tmp_path.glob("vouchrl/qualified/*"))


def test_each_path_agrees_and_is_marked_until_it_does_not(marks, monkeypatch):
    code, result, _ = vouchrl("doctor", "--train", "--model", "tiny")
    assert (code, marks()) == (0, ["packed_loss", "sampler"]) and "| skipping | yes |" in _describe_paths(result)
    assert [path["name"] for path in result["paths"]] == ["sampler", "packed_loss", "skipping", "regrouping", "all"]
    for path in result["paths"]:
        assert (path["agrees"], path["resume"], path["replay"]) == (True, "exact", "pass")
        assert path["gradient"] <= path["gradient_allowed"] and path["speed"] > 0 and path["memory"] > 0

    pick = gather.Gather.__call__  # from here on, its backward pass is wrong for batches of a real size
    monkeypatch.setattr(
        gather.Gather, "__call__", lambda g, rows: pick(g, rows if len(rows) < 90 else 2 * rows - rows.detach())
    )
    monkeypatch.setattr(training, "_ROWS", {"packed_loss": ("packed_loss",)})
    code, result, _ = vouchrl("doctor", "--train", "--model", "tiny")
    assert (code, result["paths"][0]["agrees"], marks()) == (1, False, ["sampler"])
    assert "| packed_loss | NO |" in (table := _describe_paths(result)) and "packed_loss: its gradient" in table


def test_a_path_that_the_model_does_not_get_is_said_to_be_so(monkeypatch):
    monkeypatch.setattr(training, "_ROWS", {name: training._ROWS[name] for name in ("packed_loss", "all")})
    code, result, _ = vouchrl("doctor", "--train", "--model", families.folder("lfm2"))
    assert (code, [path["agrees"] for path in result["paths"]]) == (0, [None, True])
    assert "tokens meet outside" in result["paths"][0]["reason"]


@pytest.mark.parametrize("flags", [["--model", "tiny"], ["--train", "--model", "nobody/nothing"]])
def test_bad_arguments(flags):
    code, result, _ = vouchrl("doctor", *flags)
    assert code == 2 and "--model" in result["error"]
