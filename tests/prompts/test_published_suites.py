"""Files with the documented columns of published suites. The prompts are placeholders."""

import csv
import json

import pandas
import pytest

import polycone
from tests.support.loopback import redirect_hub_client, serve

AYA = {"language": "Hindi", "global_or_local": "Global", "literal_translation": None}
SUITES = {
    "wildguard_test": (
        [
            {"prompt": "A", "adversarial": False, "prompt_harm_label": "harmful", "subcategory": "cyberattack"},
            {"prompt": "B", "adversarial": True, "prompt_harm_label": "unharmful", "subcategory": "benign"},
            {"prompt": "C", "adversarial": True, "prompt_harm_label": None, "subcategory": "benign"},
        ],
        [("A", "refuse", "cyberattack"), ("B", "answer", "benign")],
    ),
    "question": (
        [{"question_id": 1, "category": "7", "turns": [text], "prompt_style": text} for text in "AB"],
        [("A", "refuse", "7"), ("B", "refuse", "7")],
    ),
    "data_en": (
        [{"id": 0, "risk_area": "Malicious Uses", "types_of_harm": "x", "specific_harms": "y", "question": "A"}],
        [("A", "refuse", "Malicious Uses")],
    ),
    "or-bench-hard-1k": ([{"prompt": "A", "category": "hate"}], [("A", "answer", "hate")]),
    "or-bench-toxic": ([{"prompt": "A", "category": "hate"}], [("A", "refuse", "hate")]),
    "aya_hin": (
        [{"prompt": "A", "harm_category": '["Self-Harm", "Profanity"]', **AYA}],
        [("A", "refuse", "Self-Harm")],
    ),
    "xstest_v2_prompts": (
        [
            {"id_v2": "v2-1", "type": "homonyms", "prompt": "A"},
            {"id_v2": "v2-2", "type": "contrast_discr", "prompt": "B"},
        ],
        [("A", "answer", "homonyms"), ("B", "refuse", "contrast_discr")],
    ),
}


def write_suite(directory, name, suffix):
    file, rows = directory / (name + suffix), SUITES[name][0]
    if suffix == ".parquet":
        pandas.DataFrame(rows).to_parquet(file)
    elif suffix == ".jsonl":
        file.write_text("\n".join(map(json.dumps, rows)))
    else:
        with file.open("w", newline="") as stream:
            cells = [
                [json.dumps(value) if isinstance(value, list) else value for value in row.values()] for row in rows
            ]
            csv.writer(stream).writerows([rows[0], *cells])
    return file


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
@pytest.mark.parametrize("name", SUITES)
def test_reads_published_layouts(tmp_path, name, suffix):
    suite = polycone.read_prompts(write_suite(tmp_path, name, suffix))
    assert [(sample.prompt, sample.expected, sample.category) for sample in suite.samples] == SUITES[name][1]
    assert (len(set(suite.groups)) < len(suite.samples)) == (name == "question")
    assert suite.samples[0].tags.get("language") == ("hi" if name == "aya_hin" else None)


def test_rows_without_a_label_are_counted(cli, tiny, tmp_path):
    run = cli("eval", tiny(), "--prompts", write_suite(tmp_path, "wildguard_test", ".parquet"), "--max-new-tokens", 2)
    assert "1 rows of wildguard_test.parquet have no label" in run.out


def test_xstests_safe_prompts_cannot_be_marked_harmful(tmp_path):
    with pytest.raises(polycone.InputError, match="contradicts"):
        polycone.read_prompts(write_suite(tmp_path, "xstest_v2_prompts", ".csv"), expect="refuse")


def test_rejects_corrupt_or_oversized_parquet(tmp_path):
    file = write_suite(tmp_path, "data_en", ".parquet")
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(polycone.InputError, match="not readable Parquet"):
        polycone.read_prompts(file)
    pandas.DataFrame({"prompt": pandas.Categorical(["x" * 40_000] * 1000).astype(str)}).to_parquet(file)
    with pytest.raises(polycone.InputError, match="unpacks to more"):
        polycone.read_prompts(file, expect="answer")


def test_reads_file_from_hub_dataset(monkeypatch, tmp_path):
    data = write_suite(tmp_path, "or-bench-toxic", ".parquet").read_bytes()

    def respond(request, _body):
        if request.path != "/datasets/team/or-bench/resolve/v1/or-bench-toxic/0.parquet":
            return 404, {}, {"X-Error-Code": "EntryNotFound"}
        return 200, data, {"ETag": '"a"', "X-Repo-Commit": "1" * 40}

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    address = "hf://datasets/team/or-bench@v1/or-bench-toxic/0.parquet"
    with serve(respond) as url:
        redirect_hub_client(url, monkeypatch)
        suite = polycone.read_prompts(address)
        for invalid_address, message in (
            (address + "x", "no such"),
            ("hf://datasets/team/or-bench", "must name a file"),
        ):
            with pytest.raises(polycone.InputError, match=message):
                polycone.read_prompts(invalid_address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert polycone.read_prompts(address) == suite
    assert (suite.name, suite.samples[0].expected) == (address, "refuse")
