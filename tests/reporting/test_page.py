"""report.html in a real browser, with no network."""

import shutil
from itertools import pairwise

import pytest
from analysis.synthetic_runs import BASE, LAYER, LOWER, RMS, make_arm, write_run, write_sweep
from playwright.sync_api import sync_playwright

from gptlab.reporting.report import write_report, write_verdict

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
SCRIPT = "</script><script>document.title = 'ran'</script><img src=x>"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a report, and fails the test if it logs an error or asks for another file."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", problems.append)
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))

    def open_report(report):
        allowed_prefixes = (report.path.as_uri(), "data:", "blob:")
        page.on(
            "request",
            lambda asked: asked.url.startswith(allowed_prefixes) or problems.append(asked.url),
        )
        page.goto(report.path.as_uri())
        return page

    yield open_report
    assert "ran" not in page.title().split()
    page.close()
    assert problems == []


def list_plots(page):
    return page.eval_on_selector_all(".js-plotly-plot", "all => all.map(e => e.classList[1])")


def test_a_tuned_sweep(tmp_path, visit):
    arms = [
        make_arm(
            [loss + rise for loss in [losses[0], losses[1], *losses]],
            norm | {"optim.lr": lr},
            SCRIPT,
            sample=SCRIPT,
            commit="c0ffee",
        )
        for norm, losses in ((RMS, BASE), (LAYER, LOWER))
        for lr, rise in ((0.001, 0.02), (0.0101, 0), (0.0103, 0.001), (0.0107, 0.002), (0.1, 0.02))
    ]
    sweep = write_sweep(tmp_path, *arms)
    for entry, *_ in (job for jobs in arms for job in jobs):
        (sweep / entry.folder / "source").mkdir()
        comment = SCRIPT if entry.axes["model.norm"] == "layernorm" else "old"
        (sweep / entry.folder / "source/mine.py").write_text(f"x = 1\n# {comment}\n")
    page = visit(write_report([sweep], best_of="optim.lr"))
    assert list_plots(page) == ["forest", "curves", "rates"]
    assert f"{SCRIPT} model.norm=layernorm is better" in page.inner_text("h1")
    assert page.inner_text(".samples pre") == SCRIPT
    assert page.text_content(".forest .ytick").startswith("</script><script>")
    assert page.text_content(".forest .ytick").endswith("(learning rate 0.0101)")
    assert page.text_content(".rates .xtitle") == "learning rate"
    boxes = [tick.bounding_box() for tick in page.locator(".rates .xtick text").all()]
    assert len(boxes) == 3
    assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(boxes))
    assert page.locator(".diff .removed").last.inner_text().strip() == "-# old"
    assert page.locator(".diff .added").last.inner_text().strip() == f"+# {SCRIPT}"
    assert "count-based bigram" in page.text_content(".curves .shape-label-text")
    assert "model.norm" in page.inner_text(".settings thead")
    assert "c0ffee" in page.inner_text(".commits")
    assert "experiment=made_up" in page.inner_text(".commands")

    page.click("button:text-is('tokens')")
    assert page.evaluate("document.querySelector('.curves').data[1].x.at(-1)") == 256_000


def test_a_single_run(tmp_path, visit):
    inspection = {
        "symbols": ["\n", " ", "<b>"],
        "table": [[0.1, 0.2, 0.7], [0.5, 0.0, 0.5], [1.0, 0.0, 0.0]],
        "passage": [(SCRIPT, 0.0), ("z", 9.0)],
    }
    report = write_verdict([write_run(tmp_path, 2.1)])
    report.render_files(inspection)
    page = visit(report)
    assert list_plots(page) == ["curves", "table"]
    assert page.locator(".table .xtick text").all_text_contents() == ["\\n", "␣", "<b>"]
    assert page.inner_text(".passage") == f"{SCRIPT}z"
    shades = "all => all.map(e => getComputedStyle(e).backgroundColor)"
    expected, surprising = page.eval_on_selector_all(".passage span", shades)
    assert expected.endswith(", 0)")
    assert surprising.endswith(", 0.85)")
