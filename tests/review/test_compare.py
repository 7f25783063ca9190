"""`dkd compare` and `dkd analyze` on translators. Copies of one run get translations of a chosen quality."""

import csv
import gzip
import io
import random
import unicodedata
from pathlib import Path
from statistics import fmean, stdev

import pytest
from keep import keep
from mlflow import MlflowClient
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest

from dkd.review import stores
from tests.conftest import contents, dkd
from tests.review.runs import copy_run


@pytest.fixture
def system(finished, tmp_path):
    """A function that makes a run whose test translations have a share of wrong words, and returns those lines."""

    def make(name, error_rate, seed=1, nst=2.0):
        run = copy_run(finished.output, tmp_path / name, seed, nst=(2.0, nst))
        rng = random.Random(name)
        lines = []
        for reference in finished.lines("test.de"):
            words = ["x" if rng.random() < error_rate else word for word in reference.split()]
            lines.append(" ".join(words))
        (run / "predictions/test.de.txt").write_text("\n".join(lines) + "\n")
        return lines

    return make


def test_scores_and_p_values_are_sacrebleus_own(finished, system):
    systems = [(f"s{index}", system(f"s{index}", errors)) for index, errors in enumerate([0.2, 0.2, 0.17, 0.25, 0.5])]
    metrics = {"BLEU": BLEU(references=[finished.lines("test.de")])}
    sacrebleu_results = PairedTest(systems, metrics, None, test_type="bs")()[1]["BLEU"]
    cells = [entry["scores"]["test"]["bleu"] for entry in dkd("compare", *dict(systems), "--json").json["systems"]]
    assert [cell["mean"] for cell in cells] == pytest.approx([result.score for result in sacrebleu_results])
    assert [cell.get("sacrebleu_p") for cell in cells] == [result.p_value for result in sacrebleu_results]
    assert cells[4]["p"] < 0.01 < 0.05 < max(cell["p"] for cell in cells[1:])
    assert all(cell["low"] < cell["difference"] < cell["high"] for cell in cells[1:]) and cells[4]["high"] < 0


def test_p_is_below_5_percent_just_where_the_interval_leaves_out_0(system):
    names = [f"s{index}" for index in range(16)]
    for index, name in enumerate(names):
        system(name, 0.2 + index / 100, nst=2.0 + index)
    cells = [entry["scores"]["test"]["bleu"] for entry in dkd("compare", *names, "--json").json["systems"][1:]]
    assert [cell["p"] < 0.05 for cell in cells] == [not cell["low"] <= 0 <= cell["high"] for cell in cells]
    assert any(cell["sacrebleu_p"] < 0.05 <= cell["p"] for cell in cells) and any(cell["p"] < 0.05 for cell in cells)


def test_a_run_has_its_own_scores_and_does_not_differ_from_its_copy(trained, finished):
    first, second = dkd("compare", finished.output, trained.output, "--json").json["systems"]
    stored = dkd("evaluate", trained.output, "--json").json["scores"]["test"]
    for name in ("bleu", "bleu_lc_tok"):
        assert first["scores"]["test"][name]["mean"] == pytest.approx(stored[name])
        assert (second["scores"]["test"][name]["difference"], second["scores"]["test"][name]["p"]) == (0, 1)
    assert first["name"] != second["name"]


def test_seeds_are_grouped_in_every_format(finished, system):
    lines_by_run = {f"base-seed{seed}": system(f"base-seed{seed}", 0.5, seed) for seed in (1, 2, 3)}
    lines_by_run["=a_b"] = system("=a_b", 0.1, nst=5.0)
    values = [BLEU().corpus_score(lines, [finished.lines("test.de")]).score for lines in lines_by_run.values()]
    mean = fmean(values[:3])
    spread = stdev(values[:3])

    def table(table_format):
        return dkd("compare", *lines_by_run, f"--format={table_format}").ok().out

    assert table("text").split("\n")[1].split()[:5] == ["base", "3", f"{mean:.2f}", "±", f"{spread:.2f}"]
    assert f"| =a\\_b | 1 | †{values[3]:.2f} |" in table("markdown")
    assert f"base & 3 & {mean:.2f} $\\pm$ {spread:.2f} &" in table("latex")
    rows = [row for row in csv.DictReader(io.StringIO(table("csv"))) if row["score"] == "bleu"]
    assert [row["run"] for row in rows] == ["base", "'=a_b"]
    assert float(rows[1]["difference"]) == pytest.approx(values[3] - mean)


def test_seeds_with_different_recipes_are_one_row_only_by_name(system):
    runs = {"a-seed1": (1, 2.0), "a-seed2": (2, 3.0), "a-seed3": (2, 4.0), "b-seed4": (4, 2.0), "c/a-seed5": (5, 5.0)}
    for name, settings in runs.items():
        system(name, 0.5, *settings)

    def rows(*flags):
        return [entry["seeds"] for entry in dkd("compare", *runs, "--json", *flags).json["systems"]]

    assert rows() == [[1, 4], [2], [2], [5]]
    assert rows("--by-name") == [[1, 2], [2], [4], [5]]


def test_runs_that_were_scored_on_different_data_are_refused(fresh, finished):
    fresh.write("test.de", ["Etwas anderes.", *fresh.lines("test.de")[1:]])
    fresh("run", "train.steps=1").ok()
    dkd("compare", finished.output, fresh.output).refused("different data", fresh.output)
    dkd("compare", finished.output, fresh.output, "--split=val").ok()


def test_what_cannot_be_compared_is_named(trained):
    dkd("compare", trained.data).refused("neither a run nor a sweep")
    dkd("compare", trained.output, "nowhere").refused("nowhere does not exist")
    dkd("compare", "data.root=nowhere").refused("nothing to compare")
    dkd("compare", trained.output, "--split=dev").refused("one of: val, test")
    (trained.output / "predictions/test.de.txt").write_text("Eins.\n")
    dkd("compare", trained.output).refused("test.de.txt has 1 line,")
    (trained.output / "results.json").unlink()
    dkd("compare", trained.output).refused("no finished run")


def test_an_outside_system_is_scored_like_a_run_however_its_file_was_saved(system):
    system("ours", 0.4)
    lines = system("theirs", 0.1, nst=5.0)
    saved = unicodedata.normalize("NFD", "\ufeff" + "\r\n".join(lines))
    assert saved != unicodedata.normalize("NFC", saved)
    Path("k=5.de.gz").write_bytes(gzip.compress(saved.encode()))
    Path("plain.txt").write_text("\n".join(lines) + "\n")
    systems = dkd("compare", "ours", "theirs", "theirs/predictions", "k=5.de.gz", "plain.txt", "--json").json["systems"]
    assert [entry["name"] for entry in systems] == ["ours", "theirs", "predictions", "k=5.de.gz", "plain.txt"]
    assert [entry["scores"] for entry in systems[2:]] == [systems[1]["scores"]] * 3
    assert [entry["seeds"] for entry in systems] == [[1], [1], [None], [None], [None]]
    result = dkd("compare", "plain.txt", "ours", "--json").json
    assert result["baseline"] == "plain.txt" and result["systems"][1]["scores"]["test"]["bleu"]["high"] < 0


def test_an_outside_systems_file_must_fit_one_split(system):
    Path("theirs.txt").write_text("\n".join(system("ours", 0.4)) + "\n\n")
    dkd("compare", "ours", "theirs.txt").refused("theirs.txt has 38 lines", "blank")
    both = ["--split=test", "--split=val"]
    dkd("compare", "ours", "ours/predictions/test.de.txt", *both).refused("test.de.txt and val.de.txt", "folder")
    dkd("compare", "ours", "ours/predictions", *both).ok()
    dkd("compare", "ours", "ours/samples").refused("samples is neither a run nor a sweep", "test.de.txt")


def test_a_kept_run_has_no_text_or_path_of_the_users_and_scores_the_same(finished):
    keep(finished.output, Path("kept/run"))
    for content in contents(Path("kept/run")).values():
        assert str(finished.root).encode() not in content
    assert {path.name for path in Path("kept/run").iterdir()} == {
        *("recipe.yaml", "run.json", "results.json", "predictions")
    }
    runs = (finished.output, "kept/run")
    scores = [dkd("compare", run, f"data.root={finished.data}", "--json").json["systems"][0]["scores"] for run in runs]
    assert scores[0] == scores[1]
    dkd("compare", "kept/run", "data.root=nowhere").refused("nowhere/test.en does not exist")


def test_the_report_finds_where_two_runs_differ_most(finished, system):
    system("$a$", 0)
    lines = system("b", 0, nst=5.0)
    lines[11] = "<script>="
    lines[4] += " ja"
    Path("b/predictions/test.de.txt").write_text("\n".join(lines))
    page = Path(dkd("analyze", "$a$", "b", "--json").json["report"])
    with (page.parent / "differences-1.csv").open(encoding="utf-8-sig") as file:
        assert [row["line"] for row in csv.DictReader(file) if row["line"]] == ["12", "5"]
    with (page.parent / "length.csv").open(encoding="utf-8-sig") as file:
        groups = list(csv.DictReader(file))
    assert sum(int(group["sentences"]) for group in groups) == 37
    assert [float(group["$a$"]) for group in groups] == pytest.approx([100] * len(groups))
    assert all(f">{text}<" in (page.parent / "losses.svg").read_text() for text in ("ce", "nst_reverse", "$a$"))
    assert "&lt;script&gt;=" in page.read_text() and "<script" not in page.read_text()


def test_a_folder_of_the_users_is_not_replaced_by_a_report(trained):
    (trained.output / "analysis").mkdir()
    (trained.output / "analysis/notes.txt").write_text("mine")
    dkd("analyze", trained.output).refused("not a report of dkd's")
    assert contents(trained.output / "analysis") == {"notes.txt": b"mine"}


def test_folders_from_a_cluster_are_brought_in_once_and_a_report_is_logged(trained, cached, tmp_path):
    cached("train", "train.steps=2", "output=jobs/killed").ok()
    Path("jobs/killed/results.json").unlink()
    for _ in range(2):
        store = stores.import_folders([trained.root, Path("jobs")], [])
    dkd("analyze", trained.output, "tracking.uri=sqlite:///mlflow.db").ok()
    client = MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    killed, whole = client.search_runs([store.experiment], order_by=["attributes.run_name"])
    assert (killed.info.status, whole.info.status) == ("KILLED", "FINISHED")
    assert len(client.get_metric_history(whole.info.run_id, "loss")) == 60
    logged = {file.path for file in client.list_artifacts(whole.info.run_id, "analysis")}
    assert {"analysis/report.html", "analysis/losses.png"} <= logged


def test_the_ui_says_when_there_is_nothing_to_open(fresh):
    dkd("ui").refused("There is no store")
    dkd("ui", fresh.data).refused("no run or sweep")
    assert not Path("mlflow.db").exists()
