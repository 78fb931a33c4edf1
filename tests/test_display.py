import pandas as pd

from gpuimpute.display import html_summary


def test_text_is_escaped_wherever_it_stands():
    text = "<b>a & b</b>"
    table = pd.DataFrame({text: [text]}, index=pd.Index([text], name=text))
    page = html_summary(text, table.rename_axis(columns=text), [text])
    assert "<b>" not in page
    assert page.count("&lt;b&gt;a &amp; b&lt;/b&gt;") == 7


def test_a_long_table_is_cut_short():
    assert html_summary("rows", pd.DataFrame({"a": range(5000)})).count("<tr") < 70
