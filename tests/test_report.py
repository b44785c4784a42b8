"""Result files, and the page as Chromium shows it."""

import json
import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "data/results-format-1.json"
HOSTILE = '<img src=x onerror="document.title=1"></td><script>document.title=1</script>'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


def test_the_page_shows_support_failures_and_speed_with_no_request(kernproof, browser, tmp_path):
    minimal = {"op": HOSTILE, "backend": HOSTILE, "status": "crash", "how": "emulated", "cases": 1}
    failure = {"what": HOSTILE, "case": HOSTILE, "causes": [HOSTILE]}
    timing = {"op": HOSTILE, "case": HOSTILE, "backend": HOSTILE, "seconds": 1, "peer": True, "extra_bytes": 3 << 19}
    other = {"format": 1, "environment": {HOSTILE: HOSTILE}, "results": [minimal | {"failure": failure}, timing]}
    (tmp_path / "other.json").write_text(json.dumps(other), encoding="utf-8-sig")

    assert kernproof("report", RELEASED, "other.json").code == 1

    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert requests == [page.url]
    assert (page.title(), page.locator("img, script").count()) == ("kernproof report", 0)
    assert page.locator(".failure dd.what").last.inner_text() == HOSTILE
    assert "interpreted" in page.locator("#matrix td.fail").inner_text()
    page.locator("#matrix td.fail a").click()
    assert "truncates" in page.locator(".failure:target").inner_text()
    assert page.locator(".failure:target .error-map rect").first.is_visible()
    assert "1.5 MiB" in page.locator(".race").last.inner_text()
    ours, peer = (bar.bounding_box()["width"] for bar in page.locator(".race").first.locator(".bar").all())
    times = [row["seconds"] for row in json.loads(RELEASED.read_text())["results"] if "seconds" in row]
    assert ours / peer == pytest.approx(times[0] / times[1], abs=0.02)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1,\n "results": [}', "line 2 column 14"),
        ("[]", 'expected an object with "format"'),
        ('{"format": 2, "results": []}', "it has format 2"),
        ('{"format": 1, "results": [{"op": "a"}]}', "results[0]: Object missing required field `backend`"),
        (
            '{"format": 1, "results": [{"op": "a", "backend": "b", "status": "ok", "how": "native", "cases": 1}]}',
            "$.status",
        ),
        ("[" * 100000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_malformed_file_is_named_with_the_place(kernproof, tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)

    run = kernproof("report", "bad.json")

    assert run.code == 2
    assert "bad.json" in run.err
    assert message in run.err
    assert not (tmp_path / "report.html").exists()
