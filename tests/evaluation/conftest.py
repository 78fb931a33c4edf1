from pathlib import Path

import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def iris():
    table = pd.read_csv(EXAMPLES / "iris.csv")
    return table.drop(columns="Species").to_numpy(), table["Species"].to_numpy(str)


@pytest.fixture
def penguins():
    table = pd.read_csv(EXAMPLES / "penguins.csv")
    return table.drop(columns="species"), table["species"]
