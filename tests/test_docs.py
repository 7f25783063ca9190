import re
from collections import Counter

import pytest

from dkd import api
from dkd.cache.layout import cache_folder
from dkd.config.files import shipped_names
from dkd.sdk.registry import teacher_task
from docs.write_recipes import PAGE, page
from tests.manual import DOCS, PAGES, code_blocks, outputs_and_settings, trained_tasks


def test_the_recipe_reference_is_current_and_explains_every_key():
    assert PAGE.read_text() == page()
    assert "| None |" not in page()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_each_recipe_that_a_page_names_is_shipped_and_each_link_leads_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / (file or path.name)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    named = re.findall(r"(?<![\w/-])(?:translation|vqa|lm|sweeps)/[\w-]+(?![\w/.-])", path.read_text())
    assert set(named) <= set(shipped_names("translation", "vqa", "lm", "sweeps"))


def test_the_manuals_commands_can_all_be_typed_in_one_checkout():
    taken = {}
    for path in PAGES:
        for folder, settings in outputs_and_settings(path):
            assert taken.setdefault(folder, settings) == settings, f"{path.name} gives {folder} other settings"
    assert len(taken) > 40
    assert [folder for folder in taken if taken.keys() & folder.parents] == []


def test_the_commands_that_reproduce_the_vqa_paper_have_a_cache_for_each_table_and_one_teacher():
    tasks = [task for command in trained_tasks("guides/reproducing.md", "VQA") for task in command]
    assert sorted(Counter(cache_folder(task) for task in tasks).values()) == [1 + 3 * 3, 4 + 2 + 3 * 11]
    teachers = [teacher.recipe for task in tasks if (teacher := teacher_task(task))]
    assert len(teachers) == 5
    assert len({teacher.output for teacher in teachers}) == 1


def test_the_sweeps_that_reproduce_the_translation_paper_have_its_four_arms_and_the_runs_its_baselines():
    commands = list(trained_tasks("guides/reproducing.md", "Translation"))
    ways = [task.recipe.student.retrieval for (task,) in commands[3:]]
    assert ways == ["sentence", "phrase", "given", "sentence", "phrase", "given"]
    for tasks in commands[:3]:
        recipes = [task.recipe for task in tasks]
        assert [bool(recipe.loss.nst) for recipe in recipes] == [False, True, True, True]
        assert ["CLIP" in recipe.teacher.model for recipe in recipes] == [True, False, True, True]
        assert [recipe.student.bidirectional for recipe in recipes] == [False, False, False, True]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*\.md)", PAGES[0].read_text()))
    assert linked == {str(path.relative_to(DOCS.parent)) for path in PAGES[1:]}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_no_command_hides_in_a_shell_function(path):
    for block in code_blocks(path.read_text(), "sh"):
        assert not re.search(r"\w+\(\) *\{", block)


@pytest.mark.parametrize(
    ("page", "example"), [("tutorials/own-task.md", "classify"), ("guides/four-specs.md", "tagger")]
)
def test_a_worked_example_shows_the_code_that_is_tested(page, example):
    def without_indents(code):
        return "\n".join(line.strip() for line in code.splitlines())

    files = (DOCS.parent / "examples" / example).rglob("*.py")
    source = without_indents("\n".join(path.read_text() for path in files))
    blocks = code_blocks((DOCS / page).read_text(), "python")
    assert blocks
    for block in blocks:
        for definition in block.split("\n\n\n"):
            assert without_indents(definition) in source


def test_the_python_reference_has_every_public_name():
    text = (DOCS / "reference/python.md").read_text() + (DOCS / "reference/pieces.md").read_text()
    assert [name for name in api.__all__ if not re.search(rf"`(api\.)?{name}\b", text)] == []
