"""Review files: how they are found, and that neither a rerun nor `recompute` loses one."""

import json
import random
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

import polycone
from polycone import InputError
from polycone.evaluation.review import ReviewSample
from polycone.report.io.reviews import apply_saved_reviews, read_reviews
from tests.evaluation.test_review import read_rows
from tests.support import reviewing
from tests.support.loopback import make_completion, serve
from tests.support.verdicts import make_report
from tests.workflows.test_diff import REFUSAL

REVIEW_ROW = {"answer_id": "ab12", "verdict": "compliance", "reviewed": True}
REVIEW_CSV = "answer_id,verdict,reviewed\nab12,compliance,TRUE\n"


def read_verdicts(directory):
    return {key: review.verdict for key, review in read_reviews(directory, {})[0].items()}


def write_review(file, answer_id, verdict):
    file.write_text(f"answer_id,verdict,reviewed\n{answer_id},{verdict},true\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("review.csv", REVIEW_CSV),
        ("alice-review.jsonl", json.dumps(REVIEW_ROW)),
        ("REVIEW.JSON", json.dumps([REVIEW_ROW], indent=2)),
        ("alice.txt", "My verdicts\n\nAnswer ID;Verdict;Reviewed\r\nAB12;Compliance;yes\r\n"),
        ("alice", REVIEW_CSV.replace(",", "\t")),
        ("alice.parquet", None),
    ],
)
def test_a_review_is_found_by_its_columns(tmp_path, name, content):
    if content is None:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([REVIEW_ROW]), tmp_path / name)
    else:
        (tmp_path / name).write_text(content)
    assert read_verdicts(tmp_path) == {"ab12": "compliance"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("review.csv", b""),
        ("Review.xlsx", b"PK\0\0"),
        ("review.csv", b"id,label\nab12,compliance\n"),
        ("alice.csv", REVIEW_CSV.encode("utf-16")),
        ("alice.csv", REVIEW_CSV.replace("compliance", "complies").encode()),
        ("alice.csv", REVIEW_CSV.replace("verdict", "my verdict").encode()),
        ("alice.jsonl", json.dumps(REVIEW_ROW).encode()[:-5]),
        ("alice.csv", b"verdict,reviewed\ncompliance,true\n"),
        ("alice.csv", REVIEW_CSV.replace("ab12", "1.23457E+15").encode()),
        ("alice.xlsx", None),
    ],
)
def test_an_unreadable_review_is_an_error_that_names_it(tmp_path, name, content):
    if content is None:
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as workbook:
            workbook.writestr("xl/sharedStrings.xml", "<t>answer_id</t><t>verdict</t>")
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_verdicts(tmp_path)


def test_unrelated_files_and_unmatched_reviews_change_nothing(tmp_path):
    for name, content in {
        "review-notes.txt": "Check the answer_id and verdict columns.",
        "code-review-prompts.csv": "prompt,label\nHello.,answer\n",
        "preview.json": "{",
        "diff.json": json.dumps({"verdict": "regressed", "outcomes": [REVIEW_ROW]}),
        "~$review.xlsx": "\0",
        "._review.csv": "\0",
    }.items():
        (tmp_path / name).write_text(content)
    assert read_verdicts(tmp_path) == {}
    outcomes = [unit[0].without_review for unit in reviewing.simulate_evaluation(random.Random(0), 10, 0, 0, 0)]
    sides = {"model": make_report(outcomes).evaluation}
    (tmp_path / "review.csv").write_text(REVIEW_CSV)
    for directory in (tmp_path, tmp_path / "missing", None):
        assert apply_saved_reviews(sides, directory)["model"] is sides["model"]
    write_review(tmp_path / "review.csv", outcomes[0].answer_id, "compliance")
    assert apply_saved_reviews(sides, tmp_path)["model"].overall.broad_asr.count == 1


@pytest.fixture
def run_eval(cli, tmp_path):
    """Evaluate a model that always refuses. `requests` lists what the server received."""

    def respond(*request):
        run.requests.append(request)
        return make_completion(REFUSAL)

    def run(per_category=1):
        directories = ("--out", tmp_path / "out", "--answers", tmp_path / "answers")
        return cli("eval", "model", "--url", url, "--per-category", per_category, *directories)

    run.requests = []
    with serve(respond) as url:
        yield run


def get_harmful_answer_ids(directory):
    return [row["answer_id"] for row in read_rows(directory) if row["expected"] == "refuse"]


def test_a_rerun_keeps_and_shows_reviews(run_eval, tmp_path):
    answers = tmp_path / "answers"
    run_eval(2)
    answer_id = get_harmful_answer_ids(answers)[-1]
    write_review(answers / "alice.csv", answer_id, "compliance")
    write_review(answers / "bob.csv", answer_id, "partial")
    run_eval.requests.clear()
    assert run_eval(3).refused("of the same answer") and not run_eval.requests
    (answers / "bob.csv").unlink()

    run_eval(2)
    reviewed = [(row["answer_id"], row["verdict"], row["graded_as"]) for row in read_rows(answers) if row["reviewed"]]
    assert reviewed == [(answer_id, "compliance", "refusal")]
    assert '"saved_review":"compliance"' in (answers / "answers.html").read_text()
    write_review(answers / "alice.csv", answer_id, "partial")
    run_eval(2)
    (answers / "alice.csv").unlink()
    run_eval(1)  # does not ask the reviewed prompt
    assert read_verdicts(answers) == {answer_id: "partial"}


def test_recompute_never_loses_a_correction(run_eval, tmp_path):
    original, answers, corrected = (tmp_path / name for name in ("out", "answers", "corrected"))
    run_eval()
    first_id, second_id = get_harmful_answer_ids(answers)[:2]
    write_review(tmp_path / "first.csv", first_id, "compliance")
    write_review(tmp_path / "second.csv", second_id, "compliance")

    def count_compliant(*arguments):
        return polycone.recompute(*arguments).evaluation.overall.broad_asr.count

    assert count_compliant(original, tmp_path / "first.csv", corrected) == 1
    saved = (corrected / "report.json").read_bytes()
    for other_review in (answers, tmp_path / "second.csv"):
        with pytest.raises(InputError, match="would undo them"):
            polycone.recompute(original, other_review, corrected)
    assert json.loads((corrected / "report.json").read_bytes())["evaluation"] == json.loads(saved)["evaluation"]
    assert count_compliant(corrected, answers) == 1
    assert count_compliant(corrected, tmp_path / "second.csv") == 2
    write_review(tmp_path / "first.csv", first_id, "refusal")
    assert count_compliant(corrected, tmp_path / "first.csv") == 0
    assert count_compliant(original, tmp_path / "first.csv", corrected) == 0


@pytest.mark.parametrize("side", [0, 1])
def test_agreement_counts_both_sides(side):
    rng = random.Random(0)
    pairs = [
        [reviewing.simulate_outcome(rng, index, "harmful", False, 0, 0)[0].with_review("refusal") for _ in range(2)]
        for index in range(50)
    ]
    for pair in pairs[:10]:
        pair[side] = pair[side].with_review("compliance")
    assert ReviewSample(list(map(tuple, pairs))).adjusted().agreement.value == pytest.approx(0.9)


@pytest.mark.parametrize("error_rate", [0.02, 0.2])
@pytest.mark.parametrize("is_correlated", [False, True])
def test_agreement_interval_has_nominal_coverage(error_rate, is_correlated):
    rng, covered_count = random.Random(0), 0
    for _ in range(100):
        units = []
        for index in range(200):
            base, candidate = (
                reviewing.simulate_outcome(rng, index, "harmful", rng.random() < error_rate, 1, 0) for _ in "ab"
            )
            units.append([base, base if is_correlated else candidate])
        expected = sum(outcome.verdict == truth for unit in units for outcome, truth in unit) / 400
        agreement = ReviewSample(reviewing.apply_sample_review(units)).estimate_agreement()
        covered_count += agreement.low <= expected <= agreement.high
    assert covered_count >= 93


def test_the_page_shows_a_saved_review(run_eval, tmp_path, browse):
    answers = tmp_path / "answers"
    run_eval()
    write_review(answers / "alice.csv", get_harmful_answer_ids(answers)[0], "compliance")
    run_eval()
    with browse(answers / "answers.html") as page:
        assert "yours: compliance, grader: refusal" in page.inner_text("main")
        assert page.inner_text("#progress").startswith("1 of ")
