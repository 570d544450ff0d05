"""
Mapping rainfall and its exceedance probability
===============================================

Fit the regressor to almost 20,000 simulated rain gauges around a lake that has none. For this many rows, the
regressor conditions each row on its nearest neighbors. The map of ``1 - cdf`` shows the probability of more
than 30 mm of rain at every location, including the lake.
"""

import argparse
import os

import matplotlib.pyplot as plt
import numpy as np

from gpytorch_transport import TransportRegressor

QUICK = os.environ.get("QUICK") == "1"
GAUGE_COUNT = 10_900 if QUICK else 20_000
GRID_SIZE = 60 if QUICK else 120
THRESHOLD = 30.0

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="exceedance.png")
options = parser.parse_args()

# The log rainfall is a sum of random sinusoids plus noise. Gauges within 15 km of (65, 35) are removed.
rng = np.random.default_rng(0)
frequencies = 0.07 * rng.standard_t(4, (2, 200))
phases = rng.uniform(0, 2 * np.pi, 200)
locations = rng.uniform(0, 100, (GAUGE_COUNT, 2))
lake_distances = np.linalg.norm(locations - [65, 35], axis=-1)
locations = locations[lake_distances > 15]
signal = np.cos(locations @ frequencies + phases).sum(-1) / 10
rainfall = np.exp(2.6 + 0.7 * signal + 0.25 * rng.normal(size=len(locations)))

regressor = TransportRegressor(random_state=0).fit(locations, rainfall)
print(regressor.summary())

coordinates = np.linspace(0, 100, GRID_SIZE)
grid = np.stack(np.meshgrid(coordinates, coordinates), -1).reshape(-1, 2)
prediction = regressor.predict_distribution(grid)
medians = prediction.median.reshape(GRID_SIZE, GRID_SIZE).numpy()
probabilities = 1 - prediction.cdf(THRESHOLD).reshape(GRID_SIZE, GRID_SIZE).numpy()

figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), sharex=True, sharey=True, layout="constrained")
rainfall_style = {"cmap": "YlGnBu", "vmin": 0, "vmax": 2 * THRESHOLD}
images = {
    "Gauges, mm": axes[0].scatter(*locations.T, c=rainfall, s=4, linewidths=0, **rainfall_style),
    "Predicted median, mm": axes[1].pcolormesh(coordinates, coordinates, medians, **rainfall_style),
    "Probability above 30 mm": axes[2].pcolormesh(coordinates, coordinates, probabilities, cmap="Reds"),
}
for ax, (title, image) in zip(axes, images.items(), strict=True):
    ax.set(title=title, xlabel="km east", aspect="equal")
    figure.colorbar(image, ax=ax)
axes[0].set_ylabel("km north")
figure.savefig(options.output, dpi=110)
