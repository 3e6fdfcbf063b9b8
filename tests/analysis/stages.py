"""The stages of an ordinary analysis. A test moves a result through `~/shift`, which no stage declares."""

import sys
from datetime import datetime
from pathlib import Path

SHIFT_FILE = Path.home() / "shift"
SHIFT = float(SHIFT_FILE.read_text()) if SHIFT_FILE.exists() else 0.0


def prepare():
    import numpy as np
    import pandas as pd

    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["x", "y"])
    table.loc[7, "y"] += SHIFT
    table["loaded"] = datetime.now()
    table.to_parquet("table.parquet")


def train():
    import joblib
    import pandas as pd
    import yaml
    from sklearn.linear_model import Ridge
    from xgboost import XGBRegressor

    table = pd.read_parquet("table.parquet")
    Path("models").mkdir()
    ridge = Ridge().fit(table[["x"]], table["y"])
    joblib.dump(ridge, "models/ridge.joblib", compress=3)
    XGBRegressor(n_estimators=3, n_jobs=1).fit(table[["x"]], table["y"]).save_model("models/trees.ubj")
    score = float(ridge.score(table[["x"]], table["y"])) + SHIFT
    Path("models/card.yaml").write_text(yaml.safe_dump({"trained": datetime.now(), "score": score}))


def plot():
    import pandas as pd
    from matplotlib.figure import Figure

    table = pd.read_parquet("table.parquet")
    figure = Figure((2, 2))
    figure.subplots().plot(table["x"], table["y"] + SHIFT, "o")
    Path("plots").mkdir()
    for ending in ["png", "svg", "pdf"]:
        figure.savefig(f"plots/points.{ending}")


def report():
    import nbformat
    import papermill

    sources = [
        "shift = 0",
        "import pandas as pd\ntable = pd.read_parquet('table.parquet')\nprint(table.y.mean() + shift)",
        "import matplotlib.pyplot as plt\nplt.figure(figsize=(1, 1))\nplt.plot(table.x)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    notebook.cells[0].metadata.tags = ["parameters"]
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python"}
    papermill.execute_notebook(notebook, "report.ipynb", {"shift": SHIFT}, progress_bar=False)


{"prepare": prepare, "train": train, "plot": plot, "report": report}[sys.argv[1]]()
