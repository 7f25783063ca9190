"""`dkd compare` and `dkd analyze` on VQA students."""

import csv
import json
import shutil

import numpy as np
import pytest

from dkd.sdk.bootstrap import bootstrap_scores
from dkd.tasks.vqa.analysis import alignment, probes
from dkd.tasks.vqa.data.columns import text_column
from tests.browser import browser, fonts_of, needs_chromium
from tests.conftest import dkd
from tests.faults.jobs import new_project
from tests.launching import needs_root
from tests.namespace import namespace

BENGALI = "ছবিতে কোন রঙ আছে?"
CHINESE = "这个形状是什么颜色？"
SCRIPT = "<script>document.title = 'run'</script> 100% \\bye?"
FORMULA = '=HYPERLINK("a") ?'


def compare_simulated_systems(metrics, random, advantage, num_images=30, questions_per_image=6):
    """Returns the significance of the difference between two random systems, of which the second has an `advantage`.

    Each system is good at some images and bad at others, so the questions about an image are not independent.
    """
    questions = [{"id": index, "gold": [{"yes": 1}]} for index in range(questions_per_image)]
    texts = ["?"] * questions_per_image
    records = [{"image": str(index), "questions": questions, text_column("en"): texts} for index in range(num_images)]

    statistics = []
    for bonus in (0, advantage):
        draws = random.random((num_images, questions_per_image))
        skill_by_image = random.beta(2, 2, (num_images, 1)) + bonus
        predictions = []
        for image_answers in np.where(draws < skill_by_image, "yes", "no").tolist():
            answers = [{"question_id": index, "answer": answer} for index, answer in enumerate(image_answers)]
            predictions.append({"en": answers})
        statistics.append(metrics.statistics(records, predictions)["en"])

    first, second = statistics
    resampled = bootstrap_scores([second], resamples=200) - bootstrap_scores([first], resamples=200)
    return metrics.significance(second.value - first.value, resampled, num_images)


def test_equal_systems_are_told_apart_one_time_in_twenty(fresh):
    metrics = fresh.task("data.languages=en", "data.zero_shot=[]").metrics_spec
    random = np.random.default_rng(0)
    verdicts = [compare_simulated_systems(metrics, random, 0) for _ in range(500)]
    assert 0.03 < np.mean([verdict.p < 0.05 for verdict in verdicts]) < 0.07
    assert all((verdict.p < 0.05) != (verdict.low <= 0 <= verdict.high) for verdict in verdicts)
    assert np.mean([compare_simulated_systems(metrics, random, 0.3).p < 0.05 for _ in range(20)]) > 0.8


def test_the_table_has_the_runs_own_scores_and_their_difference(trained, finished):
    path = trained.output / "predictions/test.de.json"
    path.write_text(json.dumps([entry | {"answer": "maybe"} for entry in json.loads(path.read_text())]))
    first, second = dkd("compare", finished.output, trained.output, "--json").json["systems"]
    stored = json.loads((finished.output / "results.json").read_text())["scores"]["test"]
    run_result = first["scores"]["test"]
    for language in ("en", "de", "en-de"):
        assert run_result[language]["mean"] == pytest.approx(stored["by_language"][language]["accuracy"])
    assert run_result["outside English"]["mean"] == pytest.approx(stored["accuracy_outside_english"])
    changed, same = (second["scores"]["test"][language] for language in ("de", "en"))
    assert (changed["difference"], changed["p"] < 0.05, same["p"]) == (
        pytest.approx(-run_result["de"]["mean"]),
        True,
        1,
    )


def test_a_run_without_its_references_is_scored_against_the_questions_alone(trained, finished):
    shutil.rmtree(trained.output / "references")
    shutil.rmtree(trained.data / "images")
    whole, bare = dkd("compare", finished.output, trained.output, f"data.root={trained.data}", "--json").json["systems"]
    assert bare["scores"]["test"]["mean"]["mean"] == whole["scores"]["test"]["mean"]["mean"] > 0


def test_an_outside_system_is_a_folder_of_answers_in_any_order(finished, tmp_path):
    outside_folder = shutil.copytree(finished.output / "predictions", tmp_path / "VL-BERT")
    path = outside_folder / "test.de.json"
    answers = [entry | {"question_id": str(entry["question_id"])} for entry in reversed(json.loads(path.read_text()))]
    path.write_text(json.dumps(answers))
    run_result, outside = dkd("compare", finished.output, outside_folder, "--json").json["systems"]
    assert (outside["name"], outside["scores"]["test"]["de"]["difference"]) == ("VL-BERT", 0)
    assert outside["scores"]["test"]["de"]["mean"] == run_result["scores"]["test"]["de"]["mean"] > 0
    path.write_text(json.dumps(answers[1:]))
    dkd("compare", finished.output, outside_folder).refused(
        path, f"no answer to the question {answers[0]['question_id']}"
    )


def test_questions_are_cut_and_shuffled_by_words_or_by_characters():
    assert [probes.first_words("Is the cat  black?", share) for share in (20, 60, 100)] == [
        "Is",
        "Is the cat",
        "Is the cat  black?",
    ]
    assert probes.first_words(CHINESE, 40) == "这个形状"
    assert probes.shuffle_words(BENGALI) != BENGALI and sorted(probes.shuffle_words(BENGALI).split()) == sorted(
        BENGALI.split()
    )


class FakePredictor:
    """Gives the answer that its image's features name if it `looks`, and otherwise always the first answer."""

    answers = ("0", "1", "2")

    def __init__(self, looks):
        self.looks = looks

    def best_answer_ids(self, records, questions_by_image, counts):
        (record,) = records
        (questions,) = questions_by_image
        answer_id = record["features"] if self.looks else 0
        return [answer_id] * len(questions)


@pytest.mark.parametrize(("looks", "right_image", "wrong_image", "unchanged"), [(True, 3, 0, 0), (False, 1, 1, 100)])
def test_wrong_images_cost_only_a_student_that_looks(looks, right_image, wrong_image, unchanged):
    records = [
        {
            "features": n,
            "boxes": None,
            "questions": [{"id": n, "gold": [{str(n): 1}], "answer_type": None}],
            text_column("en"): ["How many?"],
        }
        for n in range(3)
    ]
    *_, section = probes.probe_sections({"run": probes.run_probes(FakePredictor(looks), records)})
    assert section.table.rows == [["run", f"{right_image} of 3", f"{wrong_image} of 3", unchanged]]


def test_alignment_counts_the_questions_that_are_nearest_to_their_own():
    states = np.stack([np.eye(4), np.eye(4), np.eye(4)[[0, 1, 3, 2]]])
    assert alignment.ParallelQuestions({"en": [], "de": [], "zh": []}, states).match_rates() == {"de": 100, "zh": 50}


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    """Analyses a run whose test questions are in other scripts, or look like code, and returns the report's folder."""
    project = new_project("vqa", tmp_path_factory.mktemp("analysis"))
    for language, text in {"bn": BENGALI, "zh": CHINESE, "de": SCRIPT, "en-de": FORMULA}.items():
        rows = [{"id": row["id"], "question": f"{text} {row['id']}"} for row in project.rows("test.en.jsonl")]
        project.write_rows(f"test.{language}.jsonl", rows)
    project("run", "data.zero_shot=bn,zh,en-de", "train.steps=30").ok()
    dkd("analyze", project.output).ok()
    return project.output / "analysis"


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_probes_end_at_the_runs_own_accuracy(analysis):
    accuracy = json.loads((analysis.parent / "results.json").read_text())["scores"]["test"]["accuracy"]
    *parts, whole = read_csv(analysis / "partial.csv")
    assert (float(whole["accuracy"]), float(whole["unchanged (%)"])) == (pytest.approx(accuracy), 100)
    assert float(parts[0]["unchanged (%)"]) < 100
    assert float(read_csv(analysis / "shuffled.csv")[0]["in order"]) == pytest.approx(accuracy)
    assert float(read_csv(analysis / "images.csv")[0]["its own"]) == pytest.approx(accuracy)
    assert read_csv(analysis / "languages.csv")[0]["zero-shot"] == "bn, zh, en-de"


def test_questions_stay_text_in_csv_and_latex(analysis):
    questions = {row["question"].rpartition(" ")[0] for row in read_csv(analysis / "questions.csv")}
    assert {BENGALI, CHINESE, SCRIPT, "'" + FORMULA} <= questions
    assert r"\textless{}/script\textgreater{} 100\% \textbackslash{}bye?" in (analysis / "questions.tex").read_text()


@needs_root
@needs_chromium
def test_the_report_is_whole_and_legible_in_a_browser(analysis, tmp_path):
    alone = tmp_path / "report.html"
    alone.write_bytes((analysis / "report.html").read_bytes())
    with namespace(tmp_path) as closed, browser(closed) as (page, asked):
        page.goto(alone.as_uri())
        assert [url for url in asked if not url.startswith("data:")] == [alone.as_uri()]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert (page.title(), page.locator("script").count()) == ("run on test", 0)
        captions = page.locator("#attention figcaption").all_inner_texts()
        assert sum(caption.startswith("teacher, en") for caption in captions) == 4
        for text, font in {BENGALI: "Bengali", CHINESE: "CJK", SCRIPT: "Sans", FORMULA: "Sans"}.items():
            position = next(position for position, caption in enumerate(captions, 1) if text in caption)
            assert any(font in name for name in fonts_of(page, f"#attention figure:nth-child({position}) figcaption"))
