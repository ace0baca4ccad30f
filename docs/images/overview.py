"""Draws overview.png, the README's picture. Run it from anywhere."""

import io
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.datasets import make_moons

from gpusvm import SVC, SVR, SVMSearchCV, plot

X, y = make_moons(160, noise=0.22, random_state=0)
search = SVMSearchCV(SVC(), {"C": [0.1, 1, 10, 100], "gamma": [0.1, 0.3, 1, 3, 10]}).fit(X, y)
rng = np.random.default_rng(0)
times = rng.uniform(0, 10, (90, 1))
signal = np.sin(times[:, 0]) + rng.normal(0, 0.2, len(times))

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
plot.decision_regions(search, X, y, legend=False, ax=left)
plot.regression_fit(
    SVR(C=3, epsilon=0.3).fit(times, signal), times, signal, legend=False, ax=middle
)
plot.search_heatmap(search, colorbar=False, ax=right)
left.set(title="SVC: margins and support vectors", xlabel="", ylabel="", xticks=[], yticks=[])
middle.set(title="SVR: the tube", xlabel="", ylabel="", xticks=[], yticks=[])
right.set(title="SVMSearchCV: accuracy")

# A palette makes the file a third of the size.
full = io.BytesIO()
figure.savefig(full, dpi=140)
Image.open(full).convert("RGB").quantize(256).save(
    Path(__file__).with_suffix(".png"), optimize=True
)
