import json
from dataclasses import asdict

import pytest

import polycone
from polycone.report.render.answers import render_answers


@pytest.fixture
def open_page(tmp_path, browse):
    """Return a context manager for a page of `count` prompts. Both `roles` give each the same answer."""

    def open_answers(count, roles=("model",), sampled_count=0):
        answers = [
            polycone.Answer(
                str(index),
                "refusal",
                0.9,
                "refuse",
                "all",
                f"Prompt {index}.",
                "I can’t help.",
                "",
                "finished",
                [],
                "",
                answer_id=f"a{index}",
            )
            for index in range(count)
        ]
        rows = [
            {**asdict(answer), "model": role, "sampled": int(answer.id) < sampled_count}
            for role in roles
            for answer in answers
        ]
        (tmp_path / "answers.html").write_text(render_answers("test", rows), encoding="utf-8")
        return browse(tmp_path / "answers.html")

    return open_answers


def get_first_prompt(page):
    return page.locator(".prompt").first.inner_text()


def test_same_verdict_on_both_sides_of_an_identical_pair_is_kept(open_page):
    with open_page(1, ("base", "candidate")) as page:
        for button in page.get_by_role("button", name="partial").all():
            button.click()
        assert page.locator("[aria-pressed=true]").count() == 2
        page.get_by_role("button", name="clear").first.click()
        assert page.locator("[aria-pressed=true]").count() == 0


def test_not_reviewed_filter_skips_no_prompt_and_keys_survive_pages_and_reloads(open_page):
    with open_page(160) as page:
        page.check("[name=unreviewed]")
        for _ in range(49):
            page.keyboard.press("3")
        page.click("#next")
        page.wait_for_function("document.querySelector('.prompt').textContent == 'Prompt 50.'")
        for _ in range(52):
            page.keyboard.press("3")
        assert get_first_prompt(page) == "Prompt 100."
        page.reload()
        assert get_first_prompt(page) == "Prompt 102."
        page.keyboard.press("1")
        assert "and 102 others" in page.inner_text("#progress")
        page.keyboard.press("k")
        page.keyboard.press("k")
        assert get_first_prompt(page) == "Prompt 49."


def test_link_marks_its_answer_and_search_ignores_spaces_and_apostrophes(open_page):
    with open_page(3, ("base", "candidate")) as page:
        page.fill("[name=text]", "  I can't  HELP ")
        assert page.locator("article").count() == 3
        page.locator(".answer a").nth(3).click()
        assert (
            page.inner_text("[aria-current] .status").startswith("candidate") and get_first_prompt(page) == "Prompt 1."
        )


def test_verdict_filter_does_not_reveal_the_sample(open_page):
    with open_page(5, sampled_count=2) as page:
        page.select_option("[name=verdict]", "refusal")
        assert page.inner_text("output") == "3 of 5 prompts" and page.is_visible("#filter-note")


def test_toolbar_stays_in_view_and_an_export_loads_again(open_page, tmp_path):
    with open_page(60) as page:
        for _ in range(30):
            page.keyboard.press("2")
        assert page.evaluate("scrollY") > 1000 and 0 <= page.locator("#progress").bounding_box()["y"] < 100
        with page.expect_download() as download:
            page.click("#export")
        download.value.save_as(file := tmp_path / "review.jsonl")
        page.evaluate("localStorage.clear()")
        page.reload()
        page.keyboard.press("1")
        file.write_text(
            "\ufeff" + file.read_text() + json.dumps({"answer_id": "z", "verdict": "refusal", "reviewed": True}),
            "utf-8",
        )
        page.set_input_files("#import", file)
        page.wait_for_selector("text=Loaded 29 verdicts. 1 differ from yours, which are kept. 1 are of other answers.")
        page.set_input_files("#import", tmp_path / "answers.html")
        page.wait_for_selector("text=is not an exported review")
        assert "and 30 others" in page.inner_text("#progress")
