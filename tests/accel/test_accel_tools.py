"""Tools that look an estimator up by its class, or read its private attributes."""

import numpy as np
import pytest
from accel_helpers import with_and_without
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC

# The tools warn of their own use of NumPy and scikit-learn.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("kind, options", [(LinearSVC, {}), (SVC, {"kernel": "linear"})])
def test_eli5_explains_weights_and_a_prediction(kind, options):
    eli5 = pytest.importorskip("eli5")
    X, y = blobs()

    def explain():
        model = kind(tol=1e-7, **options).fit(X, y)
        both = eli5.explain_weights(model), eli5.explain_prediction(model, X[0])
        weights = [each.targets[0].feature_weights for each in both]
        return [(each.feature, each.weight) for own in weights for each in own.pos + own.neg]

    found, expected = with_and_without(explain)
    assert len(found) == 10 and [name for name, _ in found] == [name for name, _ in expected]
    assert_allclose([x for _, x in found], [x for _, x in expected], atol=1e-4)


@pytest.mark.parametrize("kind", [SVC, SVR, LinearSVC])
def test_m2cgen_writes_code_that_scores_alike(kind):
    m2cgen = pytest.importorskip("m2cgen")
    X, y = blobs(40, 3)

    def scores():
        exec(m2cgen.export_to_python(kind(tol=1e-7).fit(X, y)), names := {})
        return [names["score"](row) for row in X.tolist()]

    assert_allclose(*with_and_without(scores), atol=1e-4)


# The toolbox takes scikit-learn's default of probability="deprecated" for True.
@pytest.mark.parametrize("kind, options", [(SVC, {"probability": False}), (LinearSVC, {})])
def test_the_adversarial_robustness_toolbox_follows_the_same_gradients(kind, options):
    classification = pytest.importorskip("art.estimators.classification")
    from art.attacks.evasion import FastGradientMethod

    X, y = blobs(45, 3)

    def perturb():
        wrapped = classification.SklearnClassifier(kind(tol=1e-7, **options))
        wrapped.fit(X, np.eye(3)[y])
        moved = FastGradientMethod(wrapped, eps=1.0, norm=2).generate(X)
        return wrapped.class_gradient(X), moved, wrapped.predict(moved).argmax(axis=1)

    found, expected = with_and_without(perturb)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-3)
    assert abs(found[1] - X).max() > 0.1


@pytest.mark.parametrize("estimator", ["svc", "svc_l1"])
def test_nilearns_decoder_finds_the_same_map(estimator):
    decoding = pytest.importorskip("nilearn.decoding")
    from nibabel import Nifti1Image

    X, y = blobs(60, features=64)
    images = Nifti1Image(X.T.reshape(4, 4, 4, -1), np.eye(4))
    mask = Nifti1Image(np.ones((4, 4, 4), np.int8), np.eye(4))

    def decode():
        grid = {"C": [0.1, 1.0], "tol": [1e-7], "max_iter": [10**5]}
        decoder = decoding.Decoder(estimator, mask, cv=3, param_grid=grid, screening_percentile=100)
        decoder.fit(images, y)
        return decoder.coef_, decoder.predict(images)

    found, expected = with_and_without(decode)
    assert_allclose(found[0], expected[0], atol=1e-3)
    assert_array_equal(found[1], expected[1])


def test_skl2onnx_converts_an_accelerated_pipeline():
    skl2onnx, runtime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    X, y = blobs()
    X = X.astype(np.float32)

    def predictions():
        graph = skl2onnx.to_onnx(make_pipeline(StandardScaler(), SVR(tol=1e-7)).fit(X, y), X[:1])
        return runtime.InferenceSession(graph.SerializeToString()).run(None, {"X": X})[0]

    assert_allclose(*with_and_without(predictions), atol=1e-4)
