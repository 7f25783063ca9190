import re
from collections import Counter

import pytest

from dkd.cache.layout import cache_folder
from dkd.config.files import shipped_names
from dkd.sdk.registry import teacher_task
from docs.write_recipes import PAGE, page
from tests.manual import PAGES, trained, writers


def test_the_recipe_reference_is_current_and_explains_every_key():
    assert PAGE.read_text() == page()
    assert "| None |" not in page()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_each_recipe_that_a_page_names_is_shipped_and_each_link_leads_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / (file or path.name)
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    named = re.findall(r"(?<![\w/-])(?:translation|vqa|lm|sweeps)/[\w-]+(?![\w/.-])", path.read_text())
    assert set(named) <= set(shipped_names("translation", "vqa", "lm", "sweeps"))


def test_the_manuals_commands_can_all_be_typed_in_one_checkout():
    taken = {}
    for path in PAGES:
        for folder, settings in writers(path):
            assert taken.setdefault(folder, settings) == settings, f"{path.name} gives {folder} other settings"
    assert len(taken) > 40
    assert [folder for folder in taken if taken.keys() & folder.parents] == []


def test_the_commands_that_reproduce_the_vqa_paper_have_a_cache_for_each_table_and_one_teacher():
    tasks = [task for command in trained("reproducing.md", "VQA") for task in command]
    assert sorted(Counter(cache_folder(task) for task in tasks).values()) == [1 + 3 * 3, 4 + 2 + 3 * 11]
    teachers = [teacher.recipe for task in tasks if (teacher := teacher_task(task))]
    assert len(teachers) == 5
    assert len({teacher.output for teacher in teachers}) == 1


def test_the_sweeps_that_reproduce_the_translation_paper_have_its_four_arms_and_the_runs_its_baselines():
    commands = list(trained("reproducing.md", "Translation"))
    ways = [task.recipe.student.retrieval for (task,) in commands[3:]]
    assert ways == ["sentence", "phrase", "given", "sentence", "phrase", "given"]
    for tasks in commands[:3]:
        recipes = [task.recipe for task in tasks]
        assert [(bool(one.loss.nst), "CLIP" in one.teacher.model, one.student.bidirectional) for one in recipes] == [
            *((False, True, False), (True, False, False), (True, True, False), (True, True, True))
        ]
