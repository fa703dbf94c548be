from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from kernellib.publish import site
from kernellib.publish.runs import Run
from kernellib.viz.explorer import Fragment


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
    assert [link["href"] for link in page.select("main a")] == ["02_b.html#The-fix", "https://example.org/x.ipynb"]
    assert (page.main.code.text, page.math.text) == ("a_1_2", "a<b")


def test_pictures_in_markdown_are_embedded(tmp_path):
    (tmp_path / "beside.png").write_bytes(b"png")
    attached = new_markdown_cell("![b](attachment:b.png)", attachments={"b.png": {"image/png": "BBBB"}})
    with_pictures = replace(run("a", "# A\n\n![a](beside.png)", attached), folder=tmp_path)
    page = publish(tmp_path, with_pictures)["a"]
    assert [it["src"] for it in page.select("main img")] == ["data:image/png;base64,cG5n", "data:image/png;base64,BBBB"]
