"""The manual's Python samples run, and its links resolve."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import astra_fx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [(page, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]


@pytest.mark.parametrize(("page", "code"), SAMPLES, ids=[page.stem for page, _ in SAMPLES])
def test_manual_sample_runs(page, code, tmp_path, monkeypatch):
    if "sparsekit" in code:
        pytest.importorskip("sparsekit")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(compile(code, str(page), "exec"), namespace)
    assert "astra" in namespace or namespace["astra_fx"].verify(namespace["model"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_manual_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        if file.endswith(".png"):
            assert (page.parent / file).is_file()
            continue
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


FUNCTIONS = [member for name in astra_fx.__all__ if inspect.isfunction(member := getattr(astra_fx, name))]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_public_docstring_lists_arguments_and_example_runs(function, tmp_path, monkeypatch):
    text = inspect.getdoc(function)
    parameters = list(inspect.signature(function).parameters)
    expected_sections = ["Args", "Returns", "Raises", "Example"] if parameters else ["Returns", "Example"]
    assert re.findall(r"^(\w+):$", text, re.M) == expected_sections
    documented = re.findall(r"^    \*{0,2}(\w+): ", text.partition("Returns:")[0], re.M)
    assert documented == parameters
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {}, function.__name__, None, None)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert result.failed == 0
