import csv
import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT

from evalkit.report.page import word_diff

STORED = next((ROOT / "tests" / "stored" / "format-1").rglob("job.json")).parent
NASTY = "=1+1 <script>alert(1)</script><img src=//a.invalid> a|b [red] \x1b[31m %{x} $a$"


def store(name, speedup, loss, verdict="APPROVED", device="one", folder="runs", **details):
    """The stored result, with other figures."""
    path = Path(shutil.copytree(STORED, Path(folder, f"r{len(list(Path().rglob('job.json')))}")))
    row = json.loads((path / "result.json").read_text())
    row |= {"variant": name, "id": path.name, "verdict": verdict, "loss": loss, "speedup": speedup}
    row |= {"loss_low": loss - 1, "loss_high": loss + 1, "speedup_low": speedup - 0.1}
    row |= {"size": round(1e9 / speedup), "baseline_size": 10**9}
    row["details"] |= details
    row["details"]["machine"]["device_name"] = device
    (path / "result.json").write_text(json.dumps(row))
    return path


@pytest.fixture
def runs():
    store("gentle", 1.5, 0.0)
    store("beaten", 1.4, 2.0)
    store("bold", 10.5, 3.0, folder="more")
    store("ruinous", 12.0, 90.0, "REJECTED")
    store("elsewhere", 1.1, 5.0, device="two")
    return "runs", "more"


@pytest.fixture
def nasty():
    sample = dict.fromkeys(("id", "reference", "variant"), NASTY) | {"baseline": "a", "loss": 1}
    part = {"name": NASTY, "samples": 1, "loss": 1, "baseline": 1, "variant": 2}
    breakdown = {"groups": [part], "group_count": 2, "lengths": [], "pairs": [[2, 1]]}
    token = {"kl": 2, "sample": NASTY, "position": 3, "context": NASTY}
    token |= dict.fromkeys(("baseline", "variant"), (NASTY, 0.5))
    drift = dict.fromkeys(("kl", "top1", "tokens", "median", "p99", "max"), 1) | {"rounding": None}
    drift |= {
        "by_position": [{"first": 0, "last": 31, "kl": 1, "tokens": 9}],
        "worst_tokens": [token],
    }
    store(
        NASTY,
        2.0,
        1.0,
        worst_samples=[sample],
        breakdown=breakdown,
        command=NASTY,
        divergence=drift,
    )


def test_the_frontier_and_the_order_never_cross_devices(cli, runs):
    def report(*words):
        return json.loads(cli("report", *words, "--format=json").out)

    rows = report(*runs, "--sort=speedup")
    assert [(row["variant"], row["frontier"]) for row in rows] == [
        ("bold", True), ("gentle", True), ("beaten", False), ("ruinous", True), ("elsewhere", True),
    ]  # fmt: skip
    table = cli("report", *runs).out
    assert table.index("bold *") < table.index("beaten  ") < table.index("(two)")
    kept = report(*runs, "--filter=verdict=approved", "--filter=variant=b*", "--sort=loss")
    assert [row["variant"] for row in kept] == ["beaten", "bold"]
    assert "did you mean verdict" in cli("report", *runs, "--filter=verdic=x", code=2).err


def store_model(name, model, rates, **more):
    throughput = {"unit": "audio seconds/s", "baseline": rates[0], "variant": rates[1]}
    path = store(name, rates[1] / rates[0], 1.0, throughput=throughput, **more) / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": model}))


def test_models_on_one_data_set_and_device_share_a_table_of_absolute_speeds(cli):
    store_model("small-fast", "small", (20, 100))
    store_model("large-fast", "<large>", (8, 30))
    store_model("elsewhere", "third", (1, 2), device="two")
    table = cli("report", "runs").out.partition("all models on")[2]
    rows = [line.split() for line in table.splitlines() if line.startswith(("small", "<large>"))]
    assert [(own[0], own[3], own[-1]) for own in rows] == [
        ("small", "100.0", "small-fast"), ("<large>", "30.0", "large-fast"),
        ("small", "20.0", "none"), ("<large>", "8", "none"),
    ]  # fmt: skip
    assert (
        "third" not in table and "all models" not in cli("report", "runs", "--filter=model=s*").out
    )
    text = cli("report", "runs", "--format=md").out
    assert "| 20.0 -> 100.0 |" in text and text.count("\\<large\\> |") == 2
    assert "100,20,audio seconds/s" in cli("report", "runs", "--format=csv").out.replace(".0,", ",")
    page = cli("report", "runs", "--format=html").out
    assert page.count('data-kind="models"') == 1 and "<large>" not in page
    store_model("small-other", "small", (24, 50))
    assert " 22.0 " in cli("report", "runs").out.partition("all models on")[2]


def test_a_damaged_result_is_named_and_the_rest_show(cli, runs):
    (store("cut", 1, 1) / "result.json").write_text("{")
    store("odd", 1, 1, criteria=None)
    path = store("newer", 1, 1) / "result.json"
    path.write_text(path.read_text().replace('"format_version": ', '"format_version": 9'))
    for kind in ("table", "html"):
        done = cli("report", *runs, "absent", "--format", kind, code=1)
        assert len(done.err.splitlines()) == 4 and "upgrade evalkit" in done.err
        assert "gentle" in done.out


def test_users_text_stays_text_in_every_format(cli, nasty):
    def show(kind):
        text = cli("report", "runs", "--details", "--format", kind).out
        assert "\x1b" not in text
        return text

    shown = NASTY.replace("\x1b", r"\x1b")
    assert shown in show("table")
    assert json.loads(show("json"))[0]["variant"] == NASTY
    assert next(csv.DictReader(io.StringIO(show("csv"))))["variant"] == f"'{shown}"
    assert ElementTree.fromstring(show("junit")).find(".//testcase").get("name") == shown
    assert r"\<script\>alert(1)\</script\>\<img src=//a.invalid\> a\|b \[red\]" in show("md")
    assert "<script>" not in show("md") and "<script>alert" not in show("html")


def test_junit_passes_only_what_is_approved(cli):
    for verdict in ("APPROVED", "REJECTED", "INCONCLUSIVE", "ERROR"):
        store(verdict, 2, 1, verdict)
    cli("report", "runs", "--output=junit.xml", code=1)
    counts = ElementTree.parse("junit.xml").getroot().attrib
    assert (counts["tests"], counts["failures"], counts["errors"]) == ("4", "2", "1")


def test_a_word_diff_marks_what_went_and_what_came():
    runs = word_diff("the cat sat down", "the hat sat")
    assert runs == [
        ("span", "the"),
        ("del", "cat"),
        ("ins", "hat"),
        ("span", "sat"),
        ("del", "down"),
    ]


def test_the_page_works_offline_in_a_browser(cli, runs, nasty):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("chromium is not installed")
    shutil.copytree(ROOT / "tests" / "stored" / "format-1-trials", "runs/trials")
    cli("report", *runs, "--output=report.html")
    address, trouble = Path("report.html").absolute().as_uri(), []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program).new_page(offline=True)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address)
        assert page.locator(".lead").first.inner_text().startswith("10.50x bold")
        table = page.locator("table.sortable").first
        for order in ("beaten gentle =1+1 bold ruinous", "ruinous bold =1+1 gentle beaten"):
            table.get_by_role("button", name="speedup").click()
            names = table.locator("td:first-child").all_inner_texts()
            assert [name.split()[0] for name in names] == order.split()
        page.set_viewport_size({"width": 375, "height": 20000})
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        page.wait_for_function("() => !document.querySelector('.plot:not(.js-plotly-plot)')")
        assert page.locator(".ladder .point").count() and page.locator(".blocks .point").count()
        assert page.locator(".positions .point").count() == 1
        assert page.locator(".legendtext", has_text="smallest approved").count() == 2
        assert "<script>alert(1)</script>" in page.inner_text("body")
        assert page.locator("img").count() == 0 and page.locator("script").count() == 2
        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background) != light
        page.wait_for_function("() => document.documentElement.scrollWidth <= 375")
    assert not trouble


def test_the_page_leads_with_an_approval_and_keeps_an_early_error_with_its_rivals(cli):
    store("ruinous", 2.0, 90.0, "REJECTED", device="two")
    store("gentle", 1.5, 0.0, data_fingerprint="other")
    path = store("broken", 1.0, 0.0, "ERROR", data_fingerprint="other") / "result.json"
    row = json.loads(path.read_text()) | {"dtype": None, "threads": None}
    row["details"] = {k: v for k, v in row["details"].items() if k not in ("machine", "changed")}
    path.write_text(json.dumps(row))
    assert "ERROR in 1" in cli("report", "runs", "--output", "r.html", code=1).err
    page = Path("r.html").read_text()
    assert page.count("No variant is approved") == 1
    assert page.index("Fastest approved") < page.index("No variant is approved")
    assert "plain text" in cli("report", "runs", "--output", "r.pdf", code=1).err
