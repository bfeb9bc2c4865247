import shutil

import pytest

import egokit

CELL = """
import pandas as pd
scores = study.evaluate("mine")
stated = {
    "<i>Ridge</i> beats chance": ("ridge", "chance", [("v2t", "R@1"), ("v2t", "R@10")]),
    "Chance beats ridge": ("chance", "ridge", [("v2t", "R@1")]),
    "Ridge is higher on both": ("ridge", "chance", [("v2t", "R@1"), ("v2t", "mean rank")]),
    "A model that is not there": ("absent", "ridge", [("v2t", "R@1")]),
}
study.show("verdicts", egokit.findings.claims(scores, stated))
study.show("wide", pd.DataFrame([range(1000, 1024)]).add_prefix("score_"), "A wide table")
"""
# For each table: the width of its hidden part, and the height of its scroll bar.
OVERFLOWS = """[...document.querySelectorAll('.scrollable')].map(
    box => [box.scrollWidth - box.clientWidth, box.offsetHeight - box.clientHeight])"""
PAGE_OVERFLOWS = "document.documentElement.scrollWidth > document.documentElement.clientWidth"


def check_summary(page, run_directory):
    summary = page.locator("#scores + .egokit")
    expected = egokit.table(run_directory, metrics=["R@1"]).cells.iloc[:, :2].to_numpy()
    assert [text.strip() for text in summary.locator("td").all_inner_texts()] == list(expected.flat)
    assert summary.bounding_box()["y"] < 400
    assert "The primary score is video to text R@1" in page.inner_text("section:has(#mine)")


def check_verdicts(page):
    verdicts = page.locator("#the-findings + * td.verdict").all_inner_texts()
    assert verdicts == ["agrees on 1 of 2", "disagrees", "mixed", "cannot tell"]
    assert page.locator("section:has(#claims) .evidence div").count() == 5
    text = page.inner_text("body")
    assert "<i>Ridge</i> beats chance" in text and "Table 4: whether references" in text


def check_downloads(page, run_directory):
    for name in ("tables/mine.tex", "tables/mine.csv", "figures/mine_recall.pdf"):
        with page.expect_download() as download:
            page.locator(f"a[download='{name.partition('/')[2]}']").click()
        assert download.value.path().read_bytes() == (run_directory / name).read_bytes()


def check_navigation(page):
    text = page.inner_text("body")
    assert "pip install ." in text and "--set 'seeds=[3]'" in text
    assert "unused: not among the notebooks" in text
    terms = page.locator("dt").all_inner_texts()
    assert {"ridge.", "lda.", "ASR.", "margin."} <= set(terms)
    for link in page.locator("a:not([download])").all():
        assert page.locator(link.get_attribute("href")).count() == 1
    page.locator("#provenance").scroll_into_view_if_needed()
    assert page.locator("nav").bounding_box()["y"] == 0
    page.get_by_role("button", name="Contents").click()
    page.locator("#contents a[href='#mine']").click()
    assert 0 < page.locator("#mine").bounding_box()["y"] < 100


def check_wide_table(page):
    table = page.locator(".scrollable").last
    for width in (1280, 800):
        page.set_viewport_size({"width": width, "height": 720})
        hidden_width, bar_height = page.evaluate(OVERFLOWS)[-1]
        assert hidden_width > 0 and bar_height > 0 and not page.evaluate(PAGE_OVERFLOWS)
        table.evaluate("box => box.scrollLeft = 200")
        assert table.locator("td").first.bounding_box()["x"] == table.bounding_box()["x"]
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 without its margins.
    assert not page.evaluate(PAGE_OVERFLOWS) and not any(w for w, _ in page.evaluate(OVERFLOWS))


@pytest.mark.slow
def test_report_is_readable_as_single_file(page, own_study, notebook, tmp_path):
    notebook("claims.ipynb", CELL)
    notebook("unused.ipynb")
    notebooks = {"claims.ipynb": None, "unused.ipynb": None}
    study = own_study(models={"chance": None, "ridge": None}, notebooks=notebooks)
    report = egokit.run(
        study, out=tmp_path / "out", only=["mine", "claims"], settings={"seeds": [3]}
    )
    shutil.copy(report, copy := tmp_path / "sent.html")
    page.goto(copy.as_uri())
    check_summary(page, report.parent)
    check_verdicts(page)
    check_downloads(page, report.parent)
    check_navigation(page)
    check_wide_table(page)
