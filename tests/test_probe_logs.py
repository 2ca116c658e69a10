"""Reading nccl-tests' output."""

import io
import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest
from nccl_logs import KINDS, SHARED, SIZES, log, native_json, needs_shared, row

from vouchrl.evidence.findings import Findings
from vouchrl.fabric import Terms, probe
from vouchrl.fabric.logs import read_stream
from vouchrl.fabric.verdicts import judge

EXPECTED = json.loads((SHARED / "nccl/expected.json").read_text()) if SHARED.is_dir() else []


def judged(text, **terms):
    findings = Findings()
    found = judge(read_stream(io.StringIO(text, newline=None)), Terms(**terms).resolved(), findings)
    return {**found, **findings.as_json()}


def statuses(text, **terms):
    return [run["status"] for run in judged(text, **terms)["runs"]]


@needs_shared
@pytest.mark.parametrize("entry", EXPECTED, ids=lambda entry: entry["file"])
def test_shared_logs(entry):
    result = probe(from_output=SHARED / "nccl" / entry["file"])
    for run, expected in zip(result["runs"], entry["runs"], strict=True):
        run["busbw_oop_GBps"] = run["busbw_GBps"] if run["placement"] == "out-of-place" else None
        run["busbw_in_place_GBps"] = run["busbw_GBps"]
        assert {key: run[key] for key in expected} == expected
    assert (result["verdict"] == "pass") == all(run["status"] == "ok" for run in entry["runs"])


@pytest.mark.parametrize("collective", KINDS)
@pytest.mark.parametrize("era", ["new", "old"])
def test_a_table_tells_its_collective(collective, era):
    result = judged(log(collective=collective, era=era))
    assert result["verdict"] == "pass" and result["headline"]["busbw_GBps"] == 100 * KINDS[collective][0](8)
    assert result["headline"]["collective"] == collective


def test_the_earliest_layout_counts_milliseconds():
    assert judged(log(era="earliest"))["headline"]["busbw_GBps"] == 175


def split_rows(text, noise):
    """Noise after each piece of each row."""
    pieces = re.sub(
        r"(?m)^( +\d+ +\d+ +float +sum +-1)(.*? 0)(  .*)", rf"\g<1>{noise}\n\g<2>{noise}\n\g<3>{noise}", text
    )
    assert pieces != text
    return pieces


def prefixed(text, prefix):
    return "".join(prefix.format(n=n % 60) + line for n, line in enumerate(text.splitlines(keepends=True)))


@pytest.mark.parametrize("prefix", ["", "[1,0]<stdout>:", " 0: ", "n1: ", "[0] ", "2026-01-02 10:00:{n:02} 7 ", "> "])
@pytest.mark.parametrize(
    "noise",
    [
        None,
        "4fa1:12:34 [0] NCCL INFO Connected",
        "\n4fa1:1:2 [0] x.cc:9 NCCL WARN Cuda failure x.cc:9 'no'",
        "[17.5] UCX",
    ],
)
def test_prefixes_and_noise(prefix, noise):
    text = log(hosts=("4fa1", "n2"))
    assert judged(prefixed(split_rows(text, noise) if noise else text, prefix)) == judged(text)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: re.sub(" +", " ", text),
        lambda text: re.sub(" {2,}", "\t", text),
        lambda text: re.sub(r"(\d+\.\d+)", "\x1b[1;32m\\1\x1b[0m", text),
        lambda text: text.replace("    -1", "    -1[1,0]<stdout>:"),
        lambda text: '{"job": 7}\n' + text + f"best: {row(2**30, 999)}\n# Out of bounds values : 0 OK\n",
    ],
)
def test_as_people_keep_logs(change):
    assert judged(change(log())) == judged(log())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("text", [log(), native_json()], ids=["text", "json"])
def test_encodings(encoding, text):
    Path("log").write_text(text, encoding=encoding)
    assert probe(from_output="log")["headline"]["busbw_GBps"] == 175


def test_float_gives_the_headline_and_repeats_their_median():
    rows = [row(size, 20, type_="int8") for size in SIZES] + [row(s, speed) for speed in (80, 120, 96) for s in SIZES]
    assert judged(log(rows=rows))["headline"]["busbw_GBps"] == 168
    headline = judged(log(80) + log(120) + log(96) + log(8, "all_gather"))["headline"]
    assert (headline["busbw_GBps"], headline["repeats"], headline["range"]) == (168, 3, [140, 210])
    assert judged(log() + log(40, hosts=("n3", "n4")))["headline"]["hosts"] == {"n3": 4, "n4": 4}


def test_a_declared_collective_chooses_among_unnamed_ones():
    result = judged(log() + log(8, "all_gather"), collective="all_gather")
    assert (result["verdict"], result["headline"]["busbw_GBps"]) == ("pass", 7)


def test_what_cannot_pass():
    rows = [row(size, 100, wrong=size == SIZES[0]) for size in SIZES]
    assert statuses(log(rows=rows).replace(" True", "1").replace("False", "0")) == ["failed"]
    assert statuses(log().replace("175.00", "275.00")) == ["failed"]
    assert statuses(log(era="old").replace("2e-07", "3e+00", 1)) == ["failed"]
    assert statuses(log(era="old").replace("2e-07", "2e-07*", 1)) == ["failed"]
    assert statuses(log().replace(": 1\n", ": 1 FAILED\n")) == ["failed"]
    assert statuses(log() + "n1: Test CUDA failure common.cu:9 'no device'\n") == ["ok", "failed"]
    assert statuses(log().replace(row(2**30, 100) + "\n", "")) == ["truncated"]
    assert statuses(log(ranks=1, hosts=["n1"])) == ["single_rank"]
    assert statuses(log(), collective="reduce_scatter") == statuses(log(), collective="broadcast") == ["failed"]
    assert judged(log(named=True), collective="all_gather")["verdict"] == "fail"
    both = "".join(line * 2 for line in log().splitlines(keepends=True))
    assert statuses(both) == ["failed", "failed"]


def test_a_table_without_its_devices_is_still_checked():
    text = re.sub(r"#  Rank.*\n", "", log())
    assert (judged(text)["headline"]["ranks"], judged(text)["headline"]["busbw_GBps"]) == (None, 175)
    assert statuses(text.replace("175.00", "170.00")) == ["failed"]
    assert judged(text, gpus=8)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("terms", "verdict"),
    [
        ({"gpus": 8, "gpus_per_node": 4}, "pass"),
        ({"gpus": 16}, "fail"),
        ({"gpus_per_node": 8}, "fail"),
        ({"floor": 175}, "pass"),
        ({"floor": "175.1"}, "fail"),
        ({"floor": "azure-a100"}, "inconclusive"),
    ],
)
def test_terms(terms, verdict):
    assert judged(log(), **terms)["verdict"] == verdict


def test_a_published_floor_is_held_against_its_own_measure():
    rows = [row(2**power, 173) for power in range(26, 34)]
    text = log(hosts=["n1"], rows=rows).replace(str(2**31), str(2**33), 1)
    amd, azure = judged(text, floor="amd-mi300x"), judged(text, floor="azure-a100")
    assert (amd["verdict"], amd["floor"]["measured_GBps"]) == ("pass", 305.78)  # out of place it is 302.75
    assert azure["floor"]["measured_GBps"] == pytest.approx(304.265) and "Azure" in azure["floor"]["source"]
    assert judged(text, floor="azure-h100")["verdict"] == "inconclusive"


def test_line_rate_says_where_it_means_little():
    rates = [judged(log(20, hosts=hosts), line_rate_gbps=400)["line_rate"] for hosts in ("a", "ab", "abcd")]
    assert [(rate["delivered_over_line_rate"], len(rate["caveats"])) for rate in rates] == [
        (0.7, 1),
        (0.7, 1),
        (0.7, 0),
    ]


def test_json():
    assert judged(native_json(), gpus=8, gpus_per_node=8)["verdict"] == "pass"
    assert statuses(native_json() + native_json()[:-50]) == ["ok", "truncated"]
    assert statuses(native_json().replace('"true"', '"false"')) == ["failed"]
    common = {"name": "AllReduce", "ranks": 8, "size": 2**30, "type": "float", "redop": "sum", "wrong": "0"}
    rows = [
        {**common, "inPlace": place, "time": 2**30 / speed / 1e3, "algBw": speed, "busBw": speed * 1.75}
        for place, speed in enumerate([100.0, 104.0])
    ]
    for text in json.dumps(rows), "\n".join(map(json.dumps, rows)):
        assert (judged(text)["verdict"], judged(text)["headline"]["busbw_GBps"]) == ("pass", 175)


def garbled(text, rng):
    place, lines = rng.randrange(len(text)), text.splitlines(keepends=True)
    line, digit = rng.randrange(len(lines)), rng.choice([m.start() for m in re.finditer(r"\d", text)])
    return rng.choice(
        [
            text[:place],
            text[place:],
            text[:place] + text[place + rng.choice([1, 3, 30, 300]) :],
            text[:place]
            + rng.choice(["\n", " ", "9", ".", "-", "e+400", "nan", "\0", "é", "{", "9" * 5000])
            + text[place:],
            text[:digit] + rng.choice("0123456789") + text[digit + 1 :],
            "".join(lines[:line] + lines[line + 1 :]),
            "".join(lines[: line + 1] + lines[line:]),
        ]
    )


def test_garbled_logs_never_pass_with_a_wrong_number():
    texts = [log(era=era) for era in ("new", "old", "earliest")] + [log(collective=name) for name in KINDS]
    texts += [split_rows(log(), "n1:1:2 [0] NCCL INFO x"), native_json()]
    texts += [
        (SHARED / "nccl" / entry["file"]).read_text()
        for entry in EXPECTED
        if [run["status"] for run in entry["runs"]] == ["ok"] and entry["file"][:2] not in ("20", "24")
    ]
    rng, passes = random.Random(7), 0
    for text in texts:
        truth = judged(text)["headline"]
        for _ in range(150):
            damaged = garbled(text, rng)
            result = judged(damaged)
            json.dumps(result, allow_nan=False)
            if result["verdict"] == "pass":
                passes += 1
                assert result["headline"]["busbw_at_bytes"] == truth["busbw_at_bytes"], damaged
                assert result["headline"]["busbw_GBps"] == pytest.approx(truth["busbw_GBps"], abs=0.0101), damaged
    assert 100 < passes < 100 * len(texts)


def test_memory_is_flat_in_the_length_of_a_log():
    def peak(name, mib):
        noise = "n1:1:2 [0] NCCL INFO " + "Channel 00 " * 90 + "\n"
        Path(name).write_text(log().replace("    -1", "    -1" + noise * (mib * 170)) + "x" * mib * 2**18)
        tracemalloc.start()
        assert probe(from_output=name)["headline"]["busbw_GBps"] == 175
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak("long", 48) < peak("short", 12) + 2 * 2**20
