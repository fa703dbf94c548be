import re

from kernellib.viz import text


def test_a_table_puts_numbers_right_and_words_left_and_keeps_text_as_text():
    html = text.table([{"slot": 3971, "pool": "8.59 GB", "answer": "2 of <b> are wrong"}]).html
    assert re.findall(r'<td style="text-align: (\w+)">(.*?)</td>', html) == [
        ("right", "3,971"),
        ("right", "8.59 GB"),
        ("left", "2 of &lt;b&gt; are wrong"),
    ]
