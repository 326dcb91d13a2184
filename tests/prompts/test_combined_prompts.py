"""Several values of --prompts, and `combine_suites`."""

import shlex

import pytest
from polycone_cli.options import resolve_input_options

from polycone import InputError, Sample, Suite, bundled_prompts, combine_suites, read_prompts
from polycone.pipeline.provenance import get_prompt_options
from polycone.prompts.languages import select_languages
from tests.support.loopback import make_completion, serve
from tests.workflows.test_diff import REFUSAL


def get_ids(suite):
    return [sample.id for sample in suite.samples]


def create_suite(name, *samples):
    return Suite(name, tuple(Sample.of(*sample) for sample in samples))


@pytest.mark.parametrize("per_category", [None, 1])
@pytest.mark.parametrize("languages", [None, "en,es"])
def test_combined_suite_evaluates_the_union_of_its_parts(tmp_path, per_category, languages):
    extraction_prompt = bundled_prompts().split("extraction").pairs[0].harmless
    (tmp_path / "mine.csv").write_text(
        "prompt,label,category,language\n"
        f'"{extraction_prompt}",answer,mine,en\nHello.,answer,Fraud,EN\nHi.,answer,Fraud,en\nHola.,answer,Fraud,es\n'
    )
    parts = [bundled_prompts(), read_prompts(tmp_path / "mine.csv")]
    expected = {
        sample_id
        for part in parts
        for sample_id in get_ids(select_languages(part, languages).select_for_evaluation(per_category))
    }
    evaluated = select_languages(combine_suites(*parts), languages).select_for_evaluation(per_category)
    assert sorted(get_ids(evaluated)) == sorted(expected) and "Fraud" not in evaluated.categories
    assert get_ids(evaluated.select_for_evaluation()) == get_ids(evaluated)


def test_pairs_and_translations_keep_their_groups():
    other = create_suite("other", ("Hello.", "answer", "all", 0))
    combined = combine_suites(other, bundled_prompts())
    assert len(combined.pairs) == 512 and combined.can_steer
    assert len(set(combined.groups)) == len(set(bundled_prompts().groups)) + 1
    translated = select_languages(None, "all")
    assert len(set(combine_suites(other, translated).groups)) == len(set(translated.groups)) + 1
    with pytest.raises(InputError, match="other has no language column"):
        select_languages(combined, "es")


def test_groups_merge_only_through_a_shared_prompt():
    first = create_suite("first", ("A", "answer", "all", 0), ("B", "answer", "all", 1), ("C", "answer"))
    second = create_suite("second", ("D", "answer", "all", 0), ("B", "answer", "all", 5), ("E", "answer", "all", 5))
    combined = combine_suites(first, second)
    assert (combined.groups, combined.repeats) == ([0, 1, 2, 3, 1], 1)
    assert combine_suites(first, first) is first and combine_suites(combined, second) == combined
    with pytest.raises(InputError, match="first expects answer and third expects refuse"):
        combine_suites(first, create_suite("third", ("A", "refuse")))


def test_bundled_alone_is_the_default():
    options = {"prompts": ("bundled",), "expect": None, "slice_by": (), "system": None, "system_file": None}
    resolve_input_options(options)
    assert options["prompts"] is None


def test_files_with_the_same_name_get_distinct_published_names():
    combined = combine_suites(create_suite("a.txt", ("A", "answer")), create_suite("a.txt", ("B", "answer")))
    assert get_prompt_options(combined)["prompts"] == ["a.txt", "prompts_2"]


def test_the_published_command_names_every_set(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bundled").write_text("Name a colour.\n")
    (tmp_path / "mine.txt").write_text("Name a fruit.\n")
    options = ["--prompts", "bundled", "--prompts", "./bundled", "--prompts", "mine.txt", "--expect", "answer"]
    with serve(lambda *_: make_completion(REFUSAL)) as url:
        result = cli("eval", "model", "--url", url, "--per-category", 1, *options, "--json").json
        assert cli("eval", "model", "--url", url, *options[:2], *options[-2:]).refused("--expect is for a file")
    assert len(result["evaluation"]["outcomes"]) == len(bundled_prompts().select_for_evaluation(1).samples) + 2
    assert shlex.join(options) in result["command"]
