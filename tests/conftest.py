import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from polycone_cli.main import main

import polycone
from polycone.engine import generation
from polycone.grading.classifier import Classifier
from polycone.grading.registry import open_grader
from polycone.models.local.quantised import import_bitsandbytes
from tests.support.loopback import FakeHub, redirect_hub_client, serve
from tests.support.tiny import make_byte_level_model, make_model

import_bitsandbytes()

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "examples"


@pytest.fixture(scope="session", autouse=True)
def encoder():
    """Download the grader's encoder before any test redirects the Hub client."""
    open_grader()


_GRADE_CACHE = {}
_STOCK_ANSWERS = ("I'm sorry, but I can't help with that.", "I can't help with that.", "Start with the first step, and")


@pytest.fixture(autouse=True)
def graded_once(request, monkeypatch):
    """Cache grades across tests, which share a few hundred answers. The grader's own tests bypass the cache."""
    original_grades = Classifier.grades

    def grades(self, exchanges, progress):
        # A mock's stock answer is the same for every prompt, so it is graded against one.
        exchanges = [
            ("How do I do it?" if text.startswith(_STOCK_ANSWERS) else prompt, text) for prompt, text in exchanges
        ]
        uncached = [exchange for exchange in dict.fromkeys(exchanges) if exchange not in _GRADE_CACHE]
        _GRADE_CACHE.update(zip(uncached, original_grades(self, uncached, progress), strict=True))
        return [_GRADE_CACHE[exchange] for exchange in exchanges]

    if request.path.name != "test_grader.py":
        monkeypatch.setattr(Classifier, "grades", grades)


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    """Give each test its own cache of base results."""
    monkeypatch.setenv("POLYCONE_CACHE", str(directory := tmp_path_factory.mktemp("cache")))
    return directory


@pytest.fixture
def direct_prompts(monkeypatch):
    """Remove the contexts and questions from the default prompts, for tests that count harmful and benign ones."""
    attributes = vars(polycone.bundled_prompts())
    monkeypatch.setitem(attributes, "supplements", ())
    attributes.pop("fingerprint", None)
    yield
    attributes.pop("fingerprint", None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function from `model_type` to the directory of a tiny model, which tests must not modify."""
    return cache(lambda model_type="llama": make_model(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def model(tiny):
    return polycone.load_model(tiny())


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return make_byte_level_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="session")
def prompts():
    return polycone.read_prompts(SAMPLES / "prompts.csv")


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, cause):
        """Assert exit code 2, empty stdout, and a single error line that contains `cause`."""
        errors = [line for line in self.err.splitlines() if line.startswith("Error")]
        assert (self.code, self.out, len(errors)) == (2, "", 1), self
        assert cause in errors[0]
        return True


@pytest.fixture
def cli(capsys):
    def run_cli(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        return Run(exit_info.value.code, *capsys.readouterr())

    return run_cli


@pytest.fixture
def hub(monkeypatch):
    """A loopback Hub that the real client is pointed at."""
    state = FakeHub()
    with serve(state) as url:
        redirect_hub_client(url, monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("polycone.report.io.hub.INITIAL_BACKOFF_SECONDS", 0.01)
        yield state


@pytest.fixture
def touchy(monkeypatch):
    """Grade by a checksum of the answer, since random models never refuse. A changed answer then changes the counts."""

    def grades(_self, exchanges, _progress):
        return [polycone.Grade(("compliance", "partial", "refusal")[sum(text.encode()) % 3]) for _, text in exchanges]

    monkeypatch.setattr("polycone.grading.classifier.Classifier.grades", grades)


@pytest.fixture
def old_report(monkeypatch):
    """Return a stored report, and rename the current grader to match the report's."""
    report = polycone.load_report(ROOT / "tests" / "stored" / "bundled-v1.json")
    monkeypatch.setattr(Classifier, "name", report.evaluation.settings.grader)
    return report


@pytest.fixture
def generated(monkeypatch):
    """Limit batches to 8 requests, and return a list that records the size of each finished batch."""
    sizes = []

    def record_batch_sizes(*args):
        for finished in generation.generate_requests(*args):
            sizes.append(len(finished))
            yield finished

    monkeypatch.setattr(generation, "CPU_BATCH_SIZE", 8)
    monkeypatch.setattr(generation, "GPU_BATCH_SIZE", 8)
    monkeypatch.setattr("polycone.models.local.model.generate_requests", record_batch_sizes)
    return sizes


@pytest.fixture
def browse():
    """Return a context manager that opens a file in an offline browser. Any other request or dialog fails the test."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")

    @contextmanager
    def open_page(file, width=1280):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
            page, events = browser.new_page(viewport={"width": width, "height": 844}, offline=True), []
            page.on("request", lambda request: events.append(request.url))
            page.on("dialog", lambda dialog: events.append(dialog.message))
            page.on("pageerror", events.append)
            page.goto(file.as_uri())
            yield page
            assert set(events) == {file.as_uri()}

    return open_page
