"""PyTorch's gradients through the kernel functions, against differences and plain PyTorch."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import require_cuda
from numpy.testing import assert_allclose

from gpusvm import kernel_matmul, kernel_matrix
from gpusvm.backends import cpu_backend

torch = pytest.importorskip("torch")

NAMES = ["linear", "poly", "rbf", "sigmoid", "laplacian", "chi2"]
every_kernel = pytest.mark.parametrize("name", NAMES)
# V's trailing shape: no V, a vector, few columns, and more than a fused product takes.
every_form = pytest.mark.parametrize("columns", [None, (), (2,), (40,)], ids=str)
rng = np.random.default_rng(0)
X, Y, V = rng.random((7, 3)) + 0.1, rng.random((5, 3)) + 0.1, rng.normal(size=(5, 2))


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("to", "on"))])
def place(request):
    """Where tensors lie, and the `device` parameter: host tensors may go to a GPU."""
    if request.param != "cpu":
        require_cuda()
    if request.param == "on" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    return {"cpu": ("cpu", "auto"), "to": ("cpu", "cuda"), "on": ("cuda", "auto")}[request.param]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(cpu_backend(), "chunk_bytes", 4000)


def leaves(*values, dtype=torch.float64, device="cpu"):
    return [torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for x in values]


def arguments(x, y, columns, gamma=0.7):
    weights = (
        [] if columns is None else [np.random.default_rng(1).normal(size=(y.shape[0], *columns))]
    )
    return x, y, gamma, 0.3, *weights


def ours(name, x, y, gamma, coef0, *v, **options):
    function = kernel_matmul if v else kernel_matrix
    return function(x, y, *v, kernel=name, gamma=gamma, coef0=coef0, **options)


def plain(name, x, y, gamma, coef0, *v, degree=3):
    if name in ("linear", "poly", "sigmoid"):
        inner = gamma * x @ y.T + coef0
        K = {"linear": x @ y.T + 0 * inner, "poly": inner**degree, "sigmoid": inner.tanh()}[name]
    else:
        gap, total = x[:, None] - y, x[:, None] + y
        terms = gap.abs() if name == "laplacian" else gap**2
        terms = terms / (total + (total == 0)) if name == "chi2" else terms
        K = torch.exp(-gamma * terms.sum(2) + 0 * coef0)
    return K @ v[0] if v else K


def gradients(result, inputs):
    upstream = np.random.default_rng(2).normal(size=result.shape).astype("float32")
    return torch.autograd.grad(result, inputs, torch.tensor(upstream).to(result))


def assert_matches_plain(name, values, dtype, place=("cpu", "auto"), **options):
    given = leaves(*values, dtype=dtype, device=place[0])
    exact = leaves(*(x.tolist() for x in given))
    got = gradients(ours(name, *given, device=place[1], **options), given)
    for found, want in zip(got, gradients(plain(name, *exact, **options), exact), strict=True):
        assert found.dtype == dtype
        # The forward pass's promise, with room for sums that cancel.
        share = 1e-8 if dtype == torch.float64 else 1e-4
        assert_allclose(found.cpu(), want, rtol=0, atol=share * want.abs().max().item())


@every_kernel
@every_form
def test_first_and_second_derivatives_match_finite_differences(name, columns):
    function, given = functools.partial(ours, name), leaves(*arguments(X, Y, columns))
    assert torch.autograd.gradcheck(function, given, fast_mode=True)
    # The fast check pairs the wrong outputs if one is constant, as an unused argument's is.
    given[2].requires_grad_(name != "linear")
    given[3].requires_grad_(name in ("poly", "sigmoid"))
    assert torch.autograd.gradgradcheck(function, given, fast_mode=True)


@every_kernel
@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tiles_and_coincident_rows_match_plain_pytorch(name, columns, dtype, place, monkeypatch):
    monkeypatch.setattr(cpu_backend(), "chunk_bytes", 4000 if place[1] == "auto" else 40_000)
    x, y = (np.random.default_rng(n).random((n, 3)).round(1) for n in (23, 19))
    x[:3], x[3], y[3] = y[:3], 0, 0
    assert_matches_plain(name, arguments(x, y, columns), dtype, place)


@every_kernel
@pytest.mark.parametrize("twice", [False, True])
def test_y_may_be_x(name, twice):
    def function(x, gamma, *v):
        return ours(name, x, x if twice else None, gamma, 0.3, *v)

    assert torch.autograd.gradcheck(function, leaves(Y, 0.7), fast_mode=True)
    assert torch.autograd.gradcheck(function, leaves(Y, 0.7, V), fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x, 0.7, V), leaves(Y), fast_mode=True)


@every_kernel
@pytest.mark.parametrize("alone", range(5))
def test_each_argument_alone_beside_numpy_arrays(name, alone):
    values = list(arguments(X, Y, ()))
    every = leaves(*values)
    values[alone] = every[alone]
    (got,) = gradients(ours(name, *values), values[alone])
    assert_allclose(got, gradients(plain(name, *every), every)[alone], atol=1e-9)


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("columns", [None, ()], ids=str)
@pytest.mark.parametrize(
    "dtype,offset,apart",
    [
        (torch.float32, 1e5, 0),
        (torch.float32, 0, 1e2),
        (torch.float32, 1e5, 1e5),
        (torch.float64, 1e12, 0),
        (torch.float64, 0, 1e9),
    ],
)
def test_rows_far_from_the_origin_or_from_their_centre(name, columns, dtype, offset, apart, place):
    x, y = (A + offset + apart * (np.arange(len(A)) % 2)[:, None] for A in (X, Y))
    assert_matches_plain(name, arguments(x, y, columns), dtype, place)


@pytest.mark.parametrize("name", ["rbf", "laplacian", "chi2"])
@pytest.mark.parametrize("scale,gamma", [(1e-15, None), (1e15, None), (1, 0.0), (1, 1e-12)])
def test_extreme_scales_in_float32(name, scale, gamma):
    gamma = scale ** (-2 if name == "rbf" else -1) if gamma is None else gamma
    assert_matches_plain(name, arguments(X * scale, Y * scale, (), gamma), torch.float32)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("columns", [None, ()], ids=str)
def test_low_degrees(degree, columns):
    assert_matches_plain("poly", arguments(X, Y, columns), torch.float64, degree=degree)


@pytest.mark.parametrize("name", ["rbf", "poly", "laplacian", "chi2"])
@pytest.mark.parametrize("rule", ["auto", "scale", "median"])
@pytest.mark.parametrize("n_rows", [4, 7])  # an even and an odd number of pairs
def test_a_gamma_derived_from_y_is_differentiated_too(name, rule, n_rows):
    function = functools.partial(kernel_matrix, kernel=name, gamma=rule)
    given = leaves(Y, X[:n_rows])
    assert (function(*given).detach().numpy() == function(Y, X[:n_rows])).all()
    assert torch.autograd.gradcheck(function, given, fast_mode=True)


@pytest.mark.parametrize("rule", ["scale", "median"])
@pytest.mark.parametrize("n_rows", [1, 4])
def test_constant_rows_have_a_constant_gamma(rule, n_rows):
    given = leaves(X, np.full((n_rows, 3), 0.1))
    got, want = (gradients(kernel_matrix(*given, gamma=x), given)[1] for x in (rule, 1.0))
    assert_allclose(got, want)


@pytest.mark.parametrize("wanted", [[4], [2, 4]])
def test_sparse_rows_are_constants(wanted):
    values = list(arguments(sp.csr_array(X), sp.coo_array(Y), (2,)))
    every = leaves(*arguments(X, Y, (2,)))
    for index in wanted:
        values[index] = every[index]
    chosen = [every[index] for index in wanted]
    got, want = gradients(ours("rbf", *values), chosen), gradients(plain("rbf", *every), chosen)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_each_gradient_has_its_arguments_dtype_and_shape(dtype):
    given = leaves(X, dtype=dtype) + leaves(Y) + leaves([[0.5]], 0.3, V, dtype=torch.float32)
    exact = leaves(*(x.tolist() for x in given))
    result = ours("poly", *given)
    assert result.dtype == torch.float32
    wanted = gradients(plain("poly", *exact[:2], exact[2][0, 0], *exact[3:]), exact)
    for leaf, got, want in zip(given, gradients(result, given), wanted, strict=True):
        assert (got.dtype, got.shape) == (leaf.dtype, leaf.shape)
        assert_allclose(got.double(), want, rtol=max(torch.finfo(leaf.dtype).eps, 1e-4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_where_none_is_wanted(mode):
    v, gamma = leaves(V, 0.7)
    with mode():
        results = kernel_matmul(X, Y, v, gamma=0.7), kernel_matmul(X, Y, V, gamma=gamma * 1)
    for result in results:
        assert not result.requires_grad
        assert_allclose(result.numpy(), kernel_matmul(X, Y, V, gamma=0.7))


@pytest.mark.parametrize("changed", range(5))
def test_a_tensor_changed_before_the_backward_pass_is_noticed(changed):
    given = [x * 1 for x in leaves(*arguments(X, Y, ()))]
    result = ours("poly", *given)
    given[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("columns", [None, ()], ids=str)
def test_the_result_and_numpy_arguments_may_be_changed(columns):
    values = arguments(X, Y.copy(), columns)
    exact, (x,) = leaves(*values), leaves(X)
    result = ours("rbf", x, *values[1:])
    for array in (values[1], *values[4:]):
        array[...] = 0
    want = gradients(3 * plain("rbf", *exact), exact[0])
    torch.testing.assert_close(gradients(result.mul_(3), x), want)


@every_form
def test_autocast_and_an_overflowed_loss_scale(columns):
    given = leaves(*arguments(X, Y, columns), dtype=torch.float32)
    want = gradients(ours("rbf", *given), given)
    with torch.autocast("cpu"):
        torch.testing.assert_close(gradients(ours("rbf", *given), given), want)
    overflowed = torch.autograd.grad((ours("rbf", *given) * np.inf).sum(), given[:3] + given[4:])
    assert not any(each.isfinite().all() for each in overflowed)


@every_kernel
@every_form
@pytest.mark.slow
def test_torch_func(name, columns, small_tiles):
    x, *rest = (leaf.detach() for leaf in leaves(*arguments(X, Y, columns)))
    got, want = (torch.func.jacrev(f, (1, 2, 3))(name, x, *rest) for f in (ours, plain))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("rule", ["auto", "scale", "median"])
@pytest.mark.slow
def test_torch_func_takes_constant_tensors_and_named_gammas(rule):
    def loss(y, v):
        return v @ kernel_matrix(y, gamma=rule) @ v

    y, v = leaves(Y, V[:, 0])
    (by_v,) = torch.autograd.grad(loss(y, v), v, create_graph=True)
    (mixed,) = torch.autograd.grad(by_v.sum(), y)
    y, v, inner = y.detach(), v.detach(), torch.func.grad(loss, 1)
    torch.testing.assert_close(inner(y, v), by_v)
    # The inner transform hides that y has a gradient.
    torch.testing.assert_close(torch.func.grad(lambda y: inner(y, v).sum())(y), mixed)
    batch = torch.tensor(X[:6]).reshape(2, 3, 3)
    found = torch.func.vmap(lambda x: kernel_matmul(x, y, v, gamma=rule))(batch)
    assert_allclose(found.ravel(), kernel_matmul(X[:6], Y, V[:, 0], gamma=rule))


@every_kernel
def test_strided_and_expanded_tensors(name):
    x, y, v = given = leaves(X.T, Y, [0.5])
    views = x.T[::2], y[:1].expand(5, 3), 0.7, 0.3, v.expand(5)
    got, want = (
        torch.autograd.grad(f(name, *views).sum(), given, None, True) for f in (ours, plain)
    )
    torch.testing.assert_close(got, want)


@every_kernel
def test_the_graph_holds_only_the_arguments(name):
    given, sizes = leaves(*arguments(X, Y, ())), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        ours(name, *given)
    assert sum(sizes) == sum(x.numel() for x in given)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from PyTorch's own forward mode
def test_what_cannot_be_differentiated_is_refused():
    (x,), forward = leaves(X), torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        kernel_matrix(forward.make_dual(x.detach(), x.detach()))
    with pytest.raises(RuntimeError, match="requires grad"):
        kernel_matrix(list(x))
    with pytest.raises(TypeError, match="layout"):
        kernel_matrix(x.to_sparse())
    for gamma in leaves([1.0, 2.0, 3.0], -1.0, np.nan):
        with pytest.raises(ValueError, match="'gamma' parameter"):
            kernel_matrix(x, gamma=gamma)
    for v in (None, V[:4], V[:, :, None], V * np.nan, torch.tensor(V * np.nan)):
        with pytest.raises(ValueError, match=r"\bV\b"):
            kernel_matmul(x, Y, v)
    with pytest.raises(ValueError, match="a row for each of Y's 5 rows"):
        kernel_matmul(x, Y, 2.0)


@pytest.mark.parametrize("by", range(4))
def test_jax_refuses_to_differentiate(by):
    jax = pytest.importorskip("jax")

    def total(x, y, v, gamma):
        return kernel_matmul(x, y, v, gamma=gamma).sum()

    with pytest.raises(TypeError, match=r"traced JAX array|'gamma' parameter"):
        jax.grad(total, by)(*map(jax.numpy.asarray, (X, Y, V, 0.7)))
