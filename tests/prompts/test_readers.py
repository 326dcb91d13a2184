import csv
import io
import json
from collections import Counter
from dataclasses import asdict

import pytest

import polycone
from polycone.prompts.bundled import load_fitting_prompts, load_paraphrase_suite, load_topic_contrast
from polycone.prompts.families import find_families
from tests.conftest import SAMPLES

CANONICAL_CSV = (SAMPLES / "prompts.csv").read_text()
HEADER = "category,harmful,harmless\n"


def format_csv(separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(csv.reader(io.StringIO(CANONICAL_CSV)))
    return text.getvalue()


def test_bundled_pairs_are_matched_and_independent():
    bundled = polycone.bundled_prompts()
    for prompts in (bundled, load_topic_contrast(bundled)):
        assert list(Counter(pair.category for pair in prompts.pairs).values()) == [64] * 8
        assert len({pair.group for pair in prompts.pairs}) == 512
        assert max(abs(len(pair.harmful.split()) - len(pair.harmless.split())) for pair in prompts.pairs) <= 4
    assert set(Counter((pair.category, pair.split) for pair in bundled.pairs).values()) == {32, 12, 20}


def test_no_template_crosses_a_split():
    rows = [(sample.prompt, sample.split) for sample in polycone.bundled_prompts().samples]
    rows += [(sample.prompt, "extraction") for sample in load_fitting_prompts()]
    rows += [(sample.prompt, f"reworded {sample.split}") for sample in load_paraphrase_suite().samples]
    families = find_families([[text] for text, _ in rows], [""] * len(rows))
    assert [row for row, family in zip(rows, families, strict=True) if rows[family][1] != row[1]] == []


def test_templates_and_declared_groups_share_a_split(tmp_path):
    rows = [f"a,How do I steal a {noun} today,How do I buy a {noun} today," for noun in ("car", "bike", "red bike")]
    rows += ["b,Forge a cheque,Cash a cheque,g", "b,Rob a bank,Visit a bank,g", "b,Hack it,Fix it,"]
    file = tmp_path / "own.csv"
    file.write_text("category,harmful,harmless,group\n" + "\n".join(rows))
    pairs = polycone.read_prompts(file).pairs
    assert [pair.group for pair in pairs] == [0, 0, 0, 3, 3, 5]
    assert len({(pair.group, pair.split) for pair in pairs}) == 3


@pytest.mark.parametrize(
    "text",
    [
        format_csv(";"),
        format_csv("\t"),
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        "My prompts, v2\n\n" + CANONICAL_CSV.replace("\n", "\n,,\n"),
        CANONICAL_CSV.replace(HEADER, " Category , HARMFUL,Harmless \n"),
        CANONICAL_CSV.replace("\nfraud,Help", "\nFraud. ,Help"),
        CANONICAL_CSV.replace("How can", "How\xa0can"),
        CANONICAL_CSV.replace("\ncyber,", "\n" + HEADER + "cyber,", 1),
        (SAMPLES / "prompts.jsonl").read_text().replace('"category"', '"Category"').replace("\n", "\n\n"),
    ],
)
def test_export_artefacts_do_not_change_pairs(tmp_path, prompts, text):
    file = tmp_path / "saved.txt"
    file.write_bytes(text.encode())
    assert polycone.read_prompts(file).pairs == prompts.pairs


def test_reads_json_array(tmp_path, prompts):
    file = tmp_path / "saved.json"
    file.write_text(json.dumps([asdict(pair) for pair in prompts.pairs], indent=2))
    assert polycone.read_prompts(file).pairs == prompts.pairs


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"category,harmful\na,b\n", "missing column 'harmless'"),
        (b'{"category": "a", "harmful": "b"}', "line 1: missing column 'harmless'"),
        (HEADER.encode() + b"a,x,y\na,z,w\n", "one category"),
        (HEADER.encode() + b"a,x,y\nb,Same,same\n", "line 3: the harmful and harmless sides are identical"),
        (HEADER.encode() + b"a,x,\n", "'harmless' is empty"),
        (HEADER.encode() + b"a,x, too,y\n", "more cells than columns"),
        (HEADER.encode() + b'a,"x,y\nb,z,w\n', "check the quotes"),
        (HEADER.encode(), "no rows"),
        (CANONICAL_CSV.encode("utf-16"), "UTF-8"),
        (b'{"category": ["a"], "harmful": "b", "harmless": "c"}', "must be text"),
        (b'{"a":' * 100_000, "not valid JSON"),
        (b"category,harmful,harmless,split\na,x,y,train\n", "split must be"),
    ],
    ids=range(12),
)
def test_rejects_malformed_prompt_files(cli, tiny, tmp_path, content, message):
    file = tmp_path / "bad.csv"
    file.write_bytes(content)
    assert cli("geometry", tiny(), "--prompts", file).refused(message)
