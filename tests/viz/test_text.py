import re

from rich.table import Table
from rich.text import Text

from kernellib.viz import text


def test_a_table_puts_numbers_right_and_words_left_and_keeps_text_as_text():
    html = text.table([{"slot": 3971, "pool": "8.59 GB", "answer": "2 of <b> are wrong"}]).html
    assert re.findall(r'<td style="text-align: (\w+)">(.*?)</td>', html) == [
        ("right", "3,971"),
        ("right", "8.59 GB"),
        ("left", "2 of &lt;b&gt; are wrong"),
    ]


def test_a_commands_table_and_remarks_become_html():
    printed = Table("case", "GB")
    printed.add_row(Text("<b>"), Text("8.6"))
    html = text.from_rich([printed, Text("1 case: <i>")]).html
    assert re.findall(r"<(th|td|p)\b[^>]*>(.*?)</", html) == [
        ("th", "case"),
        ("th", "GB"),
        ("td", "&lt;b&gt;"),
        ("td", "8.6"),
        ("p", "1 case: &lt;i&gt;"),
    ]


def test_a_table_may_have_no_rows():
    assert "<td" not in text.table([]).html
