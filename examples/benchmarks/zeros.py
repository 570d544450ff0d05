"""Compare the held-out probability of zero burned area with its frequency, in five folds of forest fires.

The data are from the UCI repository.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

from gpytorch_transport import TransportRegressor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains forestfires.csv")
    options = parser.parse_args()
    table = pd.read_csv(options.data / "forestfires.csv").select_dtypes("number")
    X = table.iloc[:, :-1]
    y = table.iloc[:, -1]
    probabilities = np.empty(len(table))
    for train_rows, test_rows in KFold(5, shuffle=True, random_state=0).split(X):
        regressor = TransportRegressor(random_state=0, progress=False)
        regressor.fit(X.iloc[train_rows], y.iloc[train_rows])
        probabilities[test_rows] = regressor.predict_distribution(X.iloc[test_rows]).cdf(0.0).numpy()
    print(f"Mean held-out cdf(0): {probabilities.mean():.3f}. Share of zeros: {(y == 0).mean():.3f}.")


if __name__ == "__main__":
    main()
