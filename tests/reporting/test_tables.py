"""A cell's text stays text in every format of a table."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from dkd.reporting.tables import NumericText, Table, wrap

AWKWARD = Table(["name", "score"], [["<script>a & b_c|d</script>", -1.5], ["=1+1", NumericText("†2.00 ± 0.10")]])


def test_text_stays_text_in_html_markdown_and_latex():
    assert "&lt;script&gt;a &amp; b_c|d&lt;/script&gt;" in AWKWARD.html()
    assert AWKWARD.markdown().split("\n")[1:3] == ["| --- | ---: |", r"| \<script\>a \& b\_c\|d\</script\> | -1.50 |"]
    assert AWKWARD.latex().split("\n")[4:6] == [
        r"\textless{}script\textgreater{}a \& b\_c\textbar{}d\textless{}/script\textgreater{} & -1.50 \\",
        r"=1+1 & $^\dagger$2.00 $\pm$ 0.10 \\",
    ]
    assert r"\textbackslash{}input\{x\}\% \$" in Table([r"\input{x}% $"], []).latex()


@pytest.mark.parametrize("text", ["=1+1", "+1", "-a", "@SUM(A1)", " =1", "\t1"])
def test_a_spreadsheet_finds_no_formula_and_numbers_stay_numbers(text):
    csv_text = Table([text, "plain"], [[-1 / 3, 'a,"b"\nc']]).csv()
    assert list(csv.reader(io.StringIO(csv_text))) == [["'" + text, "plain"], [repr(-1 / 3), 'a,"b"\nc']]


def test_the_terminal_aligns_wide_signs_and_gets_no_control_codes():
    assert Table(["q", "n"], [["是吗", 1], ["a\x1b[2J", 22]]).text() == "q       n\n是吗    1\na [2J  22"


def test_a_line_breaks_before_an_interval_and_after_a_names_slash():
    assert wrap("-0.123 (-0.150 to 0.1)", 20) == ["-0.123", "(-0.150 to 0.1)"]
    assert wrap("HuggingFaceTB/SmolLM2-135M", 20) == ["HuggingFaceTB/", "SmolLM2-135M"]


@given(st.text("ab /-()是"), st.integers(2, 30))
def test_wrapping_loses_nothing_but_spaces(text, width):
    lines = wrap(text, width)
    assert max(map(cell_len, lines)) <= width
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
