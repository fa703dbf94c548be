import html
import json
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from kernellib.publish import site
from kernellib.publish.runs import Run
from kernellib.viz.fragments import Fragment


def figure(title, png, **cell):
    output = new_output("display_data", {"image/png": png}, metadata={"image/png": {"alt": title}})
    return new_code_cell("draw()", outputs=[output], **cell)


def run(name, prose, *cells, failure=None, versions="torch 2"):
    timing = {"start_time": "2026-03-01T12:30:45+00:00", "duration": 41.7}
    notebook = new_notebook(cells=[new_markdown_cell(prose), *cells], metadata={"papermill": timing})
    return Run(name, notebook, "A card", versions, failure)


def publish(folder, *runs):
    site.publish(folder, runs, Fragment("", ""))
    return {path.stem: BeautifulSoup(path.read_text(), "html.parser") for path in folder.glob("*.html")}


@pytest.mark.parametrize(
    ("mark", "finding", "png"),
    [({}, "First", "AAAA"), ({"id": "cover"}, "Later", "BBBB"), ({"metadata": {"tags": ["cover"]}}, "Later", "BBBB")],
)
def test_the_index_shows_the_cover_or_else_the_first_figure(mark, finding, png, tmp_path):
    index = publish(tmp_path, run("a", "# The `a` bug", figure("First", "AAAA"), figure("Later", "BBBB", **mark)))[
        "index"
    ]
    card = index.article
    assert (card.h3.text, card.p.text, card.img["src"]) == ("The a bug", finding, f"data:image/png;base64,{png}")
    assert " ".join(card.select_one(".status").text.split()) == "Passed · 2026-03-01 · A card · 42 s"


def test_without_a_title_or_a_figure(tmp_path):
    card = publish(tmp_path, run("mine", "```\n# no title\n```\nIt *wraps* at\n8.6 GB. Here is why."))["index"].article
    assert (card.h3.text, card.p.text, card.img) == ("mine", "It wraps at 8.6 GB.", None)


def test_a_later_run_joins_the_earlier_reports(tmp_path):
    (tmp_path / "notes.html").write_bytes(b"\xff mine")
    site.publish(tmp_path, [run("a", "# A"), run("c #1", r"# C\1", failure="Oops")], Fragment("", ""))
    assert (tmp_path / "notes.html").read_bytes() == b"\xff mine"
    (tmp_path / "notes.html").unlink()
    pages = publish(tmp_path, run("b", "# B", versions="torch 3"))
    assert [link.text for link in pages["index"].select("article a")] == ["A", "B", r"C\1"]
    assert "2 of 3 passed" in pages["index"].text
    assert all(versions in pages["index"].footer.text for versions in ("torch 2", "torch 3"))
    links = {
        name: {link["rel"][0]: link["href"] for link in page.select(".neighbours a")} for name, page in pages.items()
    }
    assert links == {
        "index": {},
        "a": {"next": "./b.html"},
        "b": {"prev": "./a.html", "next": "./c%20%231.html"},
        "c #1": {"prev": "./b.html"},
    }


def test_titles_findings_and_errors_stay_text(tmp_path):
    markup = '"><script>alert(1)</script>'
    pages = publish(tmp_path, run("a", f"# `{markup}`", figure(markup, "AAAA"), failure=markup), run("b", "# B"))
    assert [page.script for page in pages.values()] == [None] * 3
    assert pages["index"].article.text.count(markup) == 3


def test_prose_has_its_sections_links_and_maths(tmp_path):
    prose = "## The fix\n[Next](02_b.ipynb#The-fix), [theirs](https://example.org/x.ipynb), $a_1_2$, $a<b$\n## The fix"
    page = publish(tmp_path, run("a", prose))["a"]
    anchors = [heading["id"] for heading in page.select("h2")]
    assert len(set(anchors)) == 2
    assert [link["href"] for link in page.select(".sections a")] == [f"#{anchor}" for anchor in anchors]
    assert [link["href"] for link in page.select("main p a")] == ["02_b.html#The-fix", "https://example.org/x.ipynb"]
    assert (page.main.code.text, page.math.text) == ("a_1_2", "a<b")


def test_pictures_in_markdown_are_embedded(tmp_path):
    (tmp_path / "beside.png").write_bytes(b"png")
    attached = new_markdown_cell("![b](attachment:b.png)", attachments={"b.png": {"image/png": "BBBB"}})
    with_pictures = replace(run("a", "# A\n\n![a](beside.png)", attached), folder=tmp_path)
    page = publish(tmp_path, with_pictures)["a"]
    assert [it["src"] for it in page.select("main img")] == ["data:image/png;base64,cG5n", "data:image/png;base64,BBBB"]


def test_reports_stand_in_reading_order(tmp_path):
    names = ["00_first", "01_gdn", "01b_gdn_speed", "2_cache", "10_survey", "Mine", "mine 2", "mine 10", "notes"]
    pages = publish(tmp_path, *(run(name, f"# {name}") for name in sorted(names)))
    assert [link.text for link in pages["index"].select("article a")] == names
    assert [link["href"] for link in pages["01b_gdn_speed"].select(".neighbours a")] == [
        "./01_gdn.html",
        "./2_cache.html",
    ]


def with_parameters(name, injected):
    cells = {"parameters": "size = 1\nlabel = 'a'", "injected-parameters": f"# Parameters\n{injected}"}
    return run(name, f"# {name}", *(new_code_cell(code, metadata={"tags": [tag]}) for tag, code in cells.items()))


def marks(page):
    return [[code.text for code in card.select(".parameters code")] for card in page.select("article, main:has(.cell)")]


def test_other_parameters_are_marked(tmp_path):
    pages = publish(tmp_path, with_parameters("a", "size = 1\nlabel = '<b>'"), with_parameters("b", "size = 1"))
    assert marks(pages["index"]) == [["label = '<b>'"], []]
    assert marks(pages["a"]) == [["label = '<b>'"]]


def test_reports_of_the_first_release_are_still_listed(tmp_path):
    stored = {"finding": "Found", "picture": None, "date": "2026-01-02 03:04 UTC", "seconds": 5, "device": "CPU"}
    injected = (
        '<div class="celltag_injected-parameters"><div class="input_area"><pre># Parameters\nn = 2</pre></div></div>'
    )
    for name, cell in {"a": "", "b": injected}.items():
        summary = html.escape(json.dumps(stored | {"title": name, "versions": "torch 1", "failure": None}))
        (tmp_path / f"{name}.html").write_text(
            f'<html><meta name="kernellib-summary" content="{summary}"><body>{cell}'
            '<footer><nav class="neighbours"></nav></footer></body></html>'
        )
    pages = publish(tmp_path, run("c", "# c"))
    assert marks(pages["index"]) == [[], ["n = 2"], []]
    assert [link["href"] for link in pages["b"].select(".neighbours a")] == ["./a.html", "./c.html"]


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ('File "{home}/my project/a.py", line 3', 'File "a.py", line 3'),
        ("\x1b[32m~/my project/a.py:3\x1b[39m", "a.py:3"),
        ("in {home}/my project.", "in .."),
        ("{home}/my projects/a.py", "~/my projects/a.py"),
        ("file://{home}/.cache/x", "file://~/.cache/x"),
        ("'\\n/home/someone/else/b.py'", "'\\n…/b.py'"),
        ("nvcc -I/home/someone/include", "nvcc -I…/include"),
        *((text, text) for text in ["3 GB/s, a /b/c", "/dev/null /v1/models", "https://example.org/home/a/b"]),
    ],
)
def test_how_a_path_is_shortened(printed, shown, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    cell = new_code_cell("go()", outputs=[new_output("stream", text=printed.format(home=tmp_path))])
    page = publish(tmp_path, replace(run("a", "# A", cell), folder=tmp_path / "my project"))["a"]
    assert page.select_one(".output_stream").text.strip() == shown
