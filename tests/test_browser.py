"""The public pages in Chromium, including double clicks, reordered requests and network faults."""

import base64
import csv
import hashlib
import io
import json
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from detector.cli import main
from detector.media.photo import encode_image
from tests.browsing import MARKUP, assert_accessible, download_file, download_text, intercept_request, upload_files
from tests.samples import portrait, side_by_side, write_clip
from tests.serving import wait_until
from tests.signing import C2paSigner

FAKE = encode_image(portrait(seed=900, fake=True), "PNG")
GROUP = encode_image(side_by_side(portrait(seed=900, side=150), portrait(seed=601, fake=True)), "PNG")
EVENT_URL, UPLOAD_URL = "**/gradio_api/queue/join*", "**/gradio_api/upload*"
desktop_only = pytest.mark.parametrize("tab", [(1280, "light")], indirect=True, ids=["desktop"])


def get_button(page, name):
    return page.get_by_role("button", name=name)


def get_rows(page):
    return page.locator("#batch [role=row]:has(.batch-cell):visible")


def open_panel(page, name):
    header = page.locator(".label-wrap", has_text=name)
    if "open" not in header.get_attribute("class").split():
        header.click()


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def fill_flag_form(page, claim="Real"):
    open_panel(page, "This is wrong")
    page.get_by_role("radio", name=claim, exact=True).check()
    page.get_by_role("textbox", name="How do you know?").fill(MARKUP)
    page.get_by_role("checkbox", name="Keep").check()


def read_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def list_uploads(site):
    return set((site.home / "uploads").glob("*/upload"))


def test_paste_drop_camera_and_explanations(page):
    verdict = page.locator("#result h2")
    get_button(page, "Try: No face").click()
    expect(verdict).to_contain_text("No face found")

    def paste_file(data, drop=False):
        script = """([text, drop]) => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt())], "image.png"));
            const event = drop
                ? new DragEvent("drop", { dataTransfer: clipboardData })
                : new ClipboardEvent("paste", { clipboardData });
            document.dispatchEvent(event);
        }"""
        page.evaluate(script, [base64.b64encode(data).decode(), drop])

    paste_file(b"%PDF", drop=True)
    expect(page.locator("#check-status")).to_contain_text("not a photo")
    get_button(page, "Use camera").click()
    page.locator("#camera").get_by_text("Click to Access Webcam").click()
    page.wait_for_function("document.querySelector('video')?.videoWidth")
    get_button(page, "capture photo").click()
    expect(verdict).to_contain_text("No face found")
    expect(page.locator("#camera")).to_be_hidden()
    paste_file(FAKE)
    expect(verdict).to_contain_text("Likely fake")
    expect(page.locator(".problem")).to_have_count(0)
    expect(page.locator("#result .verdict")).to_contain_text(re.compile("looks (swapped|generated)"))
    top_contributor = page.locator("#result .members label:has(:checked)").inner_text().strip()
    expect(page.locator("#result .face")).to_contain_text(f"evidence is from “{top_contributor}”")
    page.get_by_role("radio", name="Generated scene").check()
    expect(page.locator("p[data-member]:visible")).to_contain_text("signs of an AI generator")
    assert {one.get_attribute("data-member") for one in page.locator(".tile:visible").all()} <= {"scene"}

    open_panel(page, "Dig deeper")
    get_button(page, "Would it survive re-sharing?").dblclick()
    get_button(page, "Draw a Score-CAM map").click()
    expect(page.locator(".finding .tile")).to_be_visible()
    expect(page.locator(".finding").first).to_contain_text(re.compile("(Yes|Mostly|No): the verdict"))
    expect(page.locator(":is(.problem, .working):visible")).to_have_count(0)
    page.evaluate("document.querySelectorAll('.ft details').forEach((one) => one.open = true)")
    assert_accessible(page)
    report = download_text(page, "Download report")
    for expected in (hashlib.sha256(FAKE).hexdigest(), "image.png", "Strong noise", "Score-CAM: face 1"):
        assert expected in report
    assert 'src="http' not in report and "Send the flag" not in report


@desktop_only
def test_a_late_upload_event_or_explanation_never_shows_under_the_next_file(page, site):
    uploads_before = list_uploads(site)
    late_upload = intercept_request(page, UPLOAD_URL)
    upload_files(page, "#photo", **{"cancelled.png": GROUP})
    late_upload()
    with page.expect_event("requestfailed"):
        get_button(page, "Cancel").click()

    late_event = intercept_request(page, EVENT_URL)
    upload_files(page, "#photo", **{"slow.png": GROUP})
    late_event()
    upload_files(page, "#photo", **{"fake.png": FAKE})
    expect(page.locator("#chosen img")).to_be_visible()
    expect(page.locator("#result h2")).to_contain_text("Likely fake")
    late_event().continue_()
    wait_until(lambda: page.wait_for_timeout(10) or len(list_uploads(site) - uploads_before) == 1)
    open_panel(page, "Dig deeper")
    expect(page.locator(".face")).to_have_count(1)
    expect(page.locator("#chosen")).to_have_text("fake.png")

    late_event = intercept_request(page, EVENT_URL)
    get_button(page, "Would it survive re-sharing?").click()
    late_event()
    get_button(page, "Try: No face").click()
    expect(page.locator("#result h2")).to_contain_text("No face found")
    late_event().continue_()
    assert "re-sharing" not in download_text(page, "Download report")
    expect(page.locator(".finding, .problem")).to_have_count(0)


def test_tools_and_flags_follow_the_face_and_no_receipt_is_lost(page, site, store):
    uploads_before, other_tab = list_uploads(site), page.context.new_page()
    other_tab.goto(f"{site.url}/#withdraw")
    page.bring_to_front()
    upload_files(page, "#photo", **{f"{MARKUP}.png": GROUP})
    expect(page.locator("#result h2")).to_contain_text("Face 2")
    assert page.locator(".box b").first.bounding_box()["y"] < page.locator(".box").first.bounding_box()["y"] - 10
    fill_flag_form(page)
    expect(page.locator("#flag-form")).to_contain_text("What is face 2 really?")
    lost_event = intercept_request(page, EVENT_URL)
    get_button(page, "Send the flag").dblclick()
    lost_event().abort()
    second = page.locator(".saved code").inner_text()

    fill_flag_form(page, "Fake")
    page.locator("#result .box").first.click()
    expect(page.get_by_role("checkbox", name="Keep")).not_to_be_checked()
    open_panel(page, "Dig deeper")
    get_button(page, "Would it survive re-sharing?").click()
    expect(page.locator(".finding:visible")).to_contain_text("Face 1 after re-sharing")
    fill_flag_form(page)
    assert_accessible(page)
    late_event = intercept_request(page, EVENT_URL)
    get_button(page, "Send the flag").click()
    late_event()
    get_button(page, "Clear").click()
    expect(page.locator("#result .verdict")).to_have_count(0)
    late_event().continue_()
    first = page.locator("#notices code").inner_text()
    (item,) = store.iter_items()
    assert [[flag.id for flag in face.flags] for face in item.faces] == [[first], [second]]
    assert item.flags[0].comment == MARKUP
    expect(other_tab.locator(".receipt code")).to_have_text([first, second])
    other_tab.close()

    open_tab(page, "Withdraw")
    page.reload()
    expect(page.locator(".receipt code:visible")).to_have_text([first, second])
    assert_accessible(page)
    page.route(EVENT_URL, lambda route: (route.fetch(), route.abort()), times=1)
    receipt = page.locator(".receipt").first
    receipt.get_by_role("button").dblclick()
    expect(receipt).to_contain_text("The photo stays")
    for typed, expected in ((second, "the photo are erased"), (second[::-1], "No flag has this receipt")):
        page.get_by_label("Your receipt").fill(typed)
        expect(page.locator("#withdrawn")).to_be_empty()
        page.keyboard.press("Enter")
        expect(page.locator("#withdrawn")).to_contain_text(expected)
    page.reload()
    expect(page.locator("#receipts")).to_contain_text("flagged nothing")
    assert list(store.iter_items()) == [] and list_uploads(site) <= uploads_before


def test_a_clip_frame_can_be_flagged_and_the_flag_corrected(page, store, tmp_path):
    pictures = [portrait(seed=900, fake=20 <= index < 30) for index in range(50)]
    page.locator("#photo input").set_input_files(write_clip(tmp_path / "clip.mp4", pictures))
    expect(page.locator("#result .verdict")).to_contain_text(re.compile("Likely fake.*Sound is not checked", re.DOTALL))
    expect(page.locator(".moment:visible")).to_contain_text(re.compile(r"At 0:0[45]"))
    page.get_by_role("slider", name="Frame").press("Home")
    get_button(page, "Later").click()
    expect(page.locator(".moment:visible")).to_contain_text("At 0:01.4")
    fill_flag_form(page)
    expect(page.locator("#flag-form")).to_contain_text("Keep the frame at 0:01.4, and no other")
    assert_accessible(page)
    get_button(page, "Send the flag").click()
    expect(page.locator(".saved")).to_contain_text("clip.mp4 at 0:01.4")
    assert [item.flagged_face.prediction.score < 0.5 for item in store.iter_items()] == [True]
    first = page.locator(".saved code").inner_text()

    get_button(page, "Send the flag").click()
    expect(page.locator("#flag-status")).to_contain_text("needs your consent")
    assert page.evaluate("Object.keys(localStorage).filter((key) => key.includes('receipt'))") == [
        f"facetell-receipt-{first}"
    ]
    fill_flag_form(page, "Fake")
    get_button(page, "Send the flag").click()
    second = page.locator(".saved code").filter(has_not_text=first).inner_text()
    (item,) = store.iter_items()
    assert [(flag.id, flag.claim, flag.clip.time) for flag in item.flags] == [
        (first, "real", 1.4),
        (second, "fake", 1.4),
    ]
    assert download_text(page, "Download report").count('<figure class="moment') == 3


@desktop_only
def test_radio_buttons_and_the_consent_box_have_a_focus_ring(page):
    upload_files(page, "#photo", **{"group.png": GROUP})
    open_panel(page, "This is wrong")
    page.keyboard.press("Tab")
    names = {"radio": ("Real", "Generated scene"), "checkbox": ("Keep",)}
    for control in (page.get_by_role(role, name=re.compile(f"^ ?{name}")) for role in names for name in names[role]):
        control.focus()
        expect(control).to_have_css("outline-style", "solid")
        expect(control).to_have_css("outline-width", "3px")


@desktop_only
def test_a_lost_connection_restores_the_result_and_confirms_the_flag(page, store):
    upload_files(page, "#photo", **{"fake.png": FAKE})
    fill_flag_form(page)
    page.route("**/gradio_api/queue/data*", lambda route: route.abort(), times=1)
    get_button(page, "Send the flag").click()
    receipt = page.locator(".saved code").inner_text()
    expect(page.locator("#result h2")).to_contain_text("Likely fake")
    assert [flag.id for item in store.iter_items() for flag in item.flags] == [receipt]


@desktop_only
def test_several_dropped_files_go_to_many_and_survive_a_reload(page):
    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        for (const name of ["one.pdf", "two.pdf"]) dataTransfer.items.add(new File([name], name));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }""")
    expect(get_rows(page)).to_contain_text(["not a photo"] * 2)
    page.reload()
    expect(get_rows(page)).to_contain_text(["one.pdf", "two.pdf"])


def test_many_gives_every_file_a_row_and_keeps_its_table(page, tmp_path):
    open_tab(page, "Many")
    upload_files(page, "#photos", **{"old.png": encode_image(portrait(seed=900), "PNG")})
    expect(page.locator("#batch")).to_contain_text("Checked 1 of 1")
    upload_files(page, "#photos", **{f"{index}.png": b"x" for index in range(51)})
    expect(page.get_by_text("You chose 51 files, and the limit is 50.")).to_be_visible()
    page.locator(".toast-close").click()

    files = {"a.png": FAKE, "-bad.png": b"no", "huge.mp4": b"", "moved.png": FAKE, f"{MARKUP}.png": FAKE}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    os.truncate(tmp_path / "huge.mp4", 201_000_000)
    lost_upload = intercept_request(page, UPLOAD_URL)
    page.locator("#photos input").set_input_files([tmp_path / name for name in files])
    lost_upload()
    (tmp_path / "moved.png").unlink()
    lost_upload().abort()
    expect(get_rows(page)).to_contain_text(
        ["Likely fake", "Duplicate of a.png", "not a photo", "200 MB", "moved or changed", "old.png"]
    )
    expect(get_rows(page).locator("img")).to_have_count(3)
    expect(page.locator("#batch")).to_contain_text("evidence, not proof")
    assert_accessible(page)
    rows = read_csv_rows(download_text(page, "Download as CSV"))
    assert [row["path"] for row in rows] == ["old.png", "a.png", "'-bad.png", "huge.mp4", "moved.png", f"'{MARKUP}.png"]
    with zipfile.ZipFile(download_file(page, "Download all reports")) as archive:
        assert len(archive.namelist()) == 5 and b"a.png" in archive.read("0002-a.html")
        assert b'href="0002-a.html"' in archive.read("index.html")

    get_rows(page).get_by_role("button", name="a.png", exact=True).click()
    expect(page.locator("#result h2:visible")).to_contain_text("Likely fake")
    expect(page.locator("#chosen")).to_have_text("a.png")
    page.go_back()
    expect(page.locator("#batch .intake-totals:visible")).to_contain_text("Checked 3 of 6")
    get_button(page, "Clear").click()
    expect(page.locator("#batch")).to_be_hidden()


@desktop_only
def test_a_cancelled_batch_lists_its_unchecked_files_and_can_resume(page, site):
    files = {f"{seed}.png": encode_image(portrait(seed=seed, side=400), "PNG") for seed in range(3000, 3024)}
    open_tab(page, "Many")
    upload_files(page, "#photos", **files)
    page.locator("#batch-status").get_by_role("button", name="Cancel").dblclick()
    expect(page.locator("#batch-status")).to_contain_text("Cancelled.")
    wait_until(lambda: not site.get_metric("queue_jobs"))
    rows = read_csv_rows(download_text(page, "Download as CSV"))
    assert [row["path"] for row in rows] == list(files) and "not been checked" in rows[-1]["error"]
    get_button(page, "Try again").click()
    expect(page.locator("#batch")).to_contain_text("Checked 24 of 24", timeout=120_000)


def test_about_has_an_address_and_a_sample_that_runs(tab, site, tmp_path):
    tab.goto(f"{site.url}/#about")
    expect(tab.get_by_role("heading", name="Privacy")).to_be_visible()
    assert_accessible(tab)
    command = ["sh", "-ec", tab.locator("#sample").inner_text()]
    process = subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, capture_output=True)
    assert json.loads(process.stdout)["faces"]
    tab.goto(f"{site.url}/api/docs")
    expect(tab.get_by_text("/analyze").first).to_be_visible()


@desktop_only
def test_every_interface_gives_the_same_result(page, site, tiny, detector, tmp_path, monkeypatch, capsys):
    def run_scan(output_format):
        assert main(["scan", "signed.jpg", "--format", output_format]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FACETELL_MODEL", str(tiny.bundle))
    data = C2paSigner().sign(encode_image(portrait(seed=900), "JPEG", quality=95))
    Path("signed.jpg").write_bytes(data)
    result = detector.analyze("signed.jpg")
    assert (result["sha256"], result["size"], result["mode"]) == (hashlib.sha256(data).hexdigest(), [112, 112], "full")
    assert site.call("/analyze", tmp_path / "signed.jpg") == result
    assert json.loads(run_scan("jsonl")) == result | {"path": "signed.jpg"}

    upload_files(page, "#photo", **{"signed.jpg": data})
    expect(page.locator("#result h2")).to_contain_text("says that it was generated by AI")
    expect(page.locator("#result .face")).to_contain_text("do not confirm")
    page.locator("summary", has_text="About this check").click()
    assert json.loads(download_text(page, "Download this result as JSON")) == result

    open_tab(page, "Many")
    upload_files(
        page, "#photos", **{"signed.jpg": data, "broken.jpg": data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]}
    )
    expect(get_rows(page).filter(has_text="signed.jpg")).to_contain_text("says that it was generated by AI")
    expect(get_rows(page).filter(has_text="broken.jpg")).to_contain_text("Content Credentials")
    row, (expected_row,) = read_csv_rows(download_text(page, "Download as CSV"))[0], read_csv_rows(run_scan("csv"))
    fields = result | result["provenance"] | result["thresholds"]
    names = ("verdict", "score", "sha256", "mode", "model", "software", "declaration", "credentials", "fake_above")
    assert row == expected_row and all(row[name] == str(fields[name]) for name in names)
