from bench import best_splits, cases
from bench.context import ROOT, Context


def test_the_stand_in_for_cuml_is_what_grows_the_forest():
    found = best_splits._score(Context(ROOT / "examples"), cases.Case("iris"))
    assert all(found[source]["numeric"] < 0.6 for source in best_splits.SOURCES)
