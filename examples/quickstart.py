"""Train two classifiers on handwritten digits: on the GPU if there is one, else on the CPU."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from gpusvm import SVC, LSSVMClassifier

try:
    import cupy

    xp = cupy if cupy.cuda.is_available() else np
except ImportError:
    xp = np

images, digits = load_digits(return_X_y=True)
# The type of the arrays decides where the work runs.
X, X_test, y, y_test = map(xp.asarray, train_test_split(images / 16, digits, random_state=0))
print(f"{len(X)} training images and {len(X_test)} test images, as {xp.__name__} arrays")

for model in (SVC(C=10), LSSVMClassifier(C=10)):
    start = time.perf_counter()
    predicted = model.fit(X, y).predict(X_test)
    accuracy = float((predicted == y_test).mean())
    print(f"{model!r}: {accuracy:.1%} right, in {time.perf_counter() - start:.2f} s")
