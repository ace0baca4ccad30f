"""Every choice between methods for the linear models.

`plan_linear` makes the choices that a problem's shape settles. `step_costs` prices the ways to
solve one Newton system, since those change as rows gain and lose curvature. Costs are in the reads
of `LinearCosts`. Choices rest on counts alone, never on a clock, so that a fit repeats exactly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ...backends.linear_protocol import FreeSetPlan, LinearCosts

Method = Literal["Newton", "proximal Newton", "augmented Lagrangian"]
# Ways to solve a Newton system: conjugate gradients, preconditioned by the diagonal or by the
# factor of a sample of the rows; or a factor of the stored Hessian, or of the rows' products.
System = Literal["diagonal CG", "sampled CG", "stored Hessian", "row products"]

MAX_STORED_ENTRIES = 1 << 24  # 128 MB of Hessians, over all problems of a batch
MAX_SENT_ENTRIES = 1 << 21  # of Hessians from each Dask block: about the time of a round trip
MAX_EAGER_ORDER = 128  # a Hessian this small is sent with every loss, to save its own round trip
FIRST_CG_STEPS = 8  # the guess for a system, until one has been solved
SAMPLED_CG_STEPS = 6  # the steps that remain with a sampled factor
MAX_CG_STEPS = 500  # after these, a new Newton step gains more than further accuracy
# Without a penalty, a column gives way to the part that the others do not explain, if that part is
# between these shares of its length. Less is rounding; more leaves a Hessian eight digits.
DEPENDENT_SHARES = 1e-12, 1e-4


@dataclass(frozen=True)
class LinearShape:
    """What the plan needs to know of a batch."""

    n_rows: int
    width: int
    batch: int  # weight vectors
    loss: Literal["logistic", "quadratic", "non-smooth"]  # "quadratic" means piecewise so
    coupled: bool  # the weight vectors are the classes of one problem
    l1: bool
    unit_ridge: bool  # the penalty is |w|^2 / 2, on the intercept too
    one_class: bool = False
    distributed: bool = False
    l2: bool = True

    @property
    def count(self) -> int:
        return 1 if self.coupled else self.batch

    @property
    def multinomial(self) -> bool:
        return self.coupled and self.loss == "logistic"

    @property
    def order(self) -> int:
        """The weights of one problem."""
        return self.width * (self.batch if self.coupled else 1)


@dataclass(frozen=True)
class LinearPlan:
    """The methods for one batch. Change it with `dataclasses.replace`."""

    method: Method
    systems: tuple[System, ...]  # the cheapest is used; with none that can serve, "diagonal CG"
    dual_sweeps: int = 0  # passes of dual coordinate descent before `method` takes over
    # Or passes in float32 for scikit-learn's logistic loss, if the rows' mean of C times the
    # squared norm is at most this reach.
    softmax_sweeps: int = 0
    softmax_reach: float = 0.0
    free_set: FreeSetPlan = FreeSetPlan(0, 0, 0, 0, 0, 0, 0)  # noqa: RUF009 (immutable)
    weights_on_host: bool = False  # the device only sums the loss and its derivatives over the rows
    interior_start: bool = False  # the device first solves a small non-smooth batch in one launch
    # Passes in float32 that a model's problems take together, before each batch's `dual_sweeps`.
    side_by_side_sweeps: int = 0
    sample_rows: int = 0  # for "sampled CG"
    diagonal_share: float = 1.0  # "diagonal CG" divides by the ridge plus this much of the diagonal
    damped_reach: float = math.inf  # the mean of C |x|^2 from which logistic steps start damped
    float32_products: bool = False  # in conjugate gradients, while they prove accurate enough
    float32_matrices: bool = False  # Hessians and their factors, likewise
    max_product_rows: int = 4096  # for "row products": their matrix takes 128 MB

    # The augmented Lagrangian leaves out the rows far from the margin if there are this many rows,
    # and at most this share of them is near it. Otherwise the copy costs more than it saves.
    screen_from_rows: int = 1000
    screen_share: float = 0.3

    # Proximal Newton's subproblems, when the Hessian is not stored, and their steps in one round.
    lasso: Literal["coordinate descent", "accelerated gradients"] = "coordinate descent"
    lasso_steps: int = 200
    first_lasso_sweeps: int = 20  # before the first solve among the non-zero weights
    free_set_cg_steps: int = 40  # in such a solve
    stored_lasso_gain: float = 1.0  # a stored Hessian may cost this many matrix-free subproblems
    # The stored Hessian is of about this many rows, or four times as many near the optimum, for as
    # long as its steps serve. Zero for all rows.
    hessian_rows: int = 0
    # Once a subproblem has taken so many steps, the next ones store the Hessian of a few columns.
    working_set_after: float = math.inf
    working_columns: int = 0

    # An interior-point solve counts as one step of proximal Newton, after this many others. It
    # starts on `interior_columns` columns, and gives up beyond `max_interior_columns`.
    interior_after: float = math.inf
    interior_columns: int = 256
    max_interior_columns: int = 3000

    def __str__(self) -> str:
        sweeps = self.dual_sweeps or self.softmax_sweeps
        first = f"up to {sweeps} sweeps of dual coordinate descent"
        first += f" if C |x|^2 averages under {self.softmax_reach:g}" * bool(self.softmax_sweeps)
        text = f"{first}, then " * bool(sweeps) + self.method
        text = "float32 sweeps of all outputs, then " * bool(self.side_by_side_sweeps) + text
        text = "an interior-point solve, then " * self.interior_start + text
        text += " on the host" * self.weights_on_host
        rough = ["Hessians"] * self.float32_matrices + ["Hessian products"] * self.float32_products
        text += f", with {' and '.join(rough)} in float32" * bool(rough)
        if self.method != "proximal Newton":
            return f"{text}; steps by {' or '.join(self.systems or ['diagonal CG'])}"
        text += f"; steps by {self.lasso}"
        if "stored Hessian" in self.systems:
            text += " or sweeps over the stored Hessian"
            text += ", of a sample of the rows" * bool(self.hessian_rows)
        if self.working_set_after < math.inf:
            text += ", or exact solves on a working set if that is slow"
        if self.interior_after < math.inf:
            text += f"; an interior-point solve after {self.interior_after} steps"
        return text


def plan_linear(
    shape: LinearShape,
    costs: LinearCosts,
    dual: bool | None = None,
    warm: bool = False,
    hinges: int = 0,
) -> LinearPlan:
    """`dual` is the user's wish for dual coordinate descent; `warm` a start without its duals.

    `hinges` counts the model's hinge or squared-hinge problems, if they start from zero.
    """
    if shape.l1:
        return _plan_l1(shape, costs)
    # With a penalty, the gradient bounds the error however rough the steps were.
    rough = costs.float32_gram_gain > 4 and shape.l2
    if _launch_bound(shape, costs):
        return LinearPlan(
            "Newton",
            ("stored Hessian",),
            weights_on_host=True,
            damped_reach=_damped_reach(replace(shape, distributed=True)),
            float32_matrices=rough,
        )
    free_logistic = shape.loss == "logistic" and not shape.unit_ridge
    sweeps = _dual_sweeps(shape, costs, dual, warm)
    return LinearPlan(
        "augmented Lagrangian" if shape.loss == "non-smooth" else "Newton",
        _systems(shape, costs),
        sweeps,
        *((0, 0.0) if warm else _softmax_sweeps(shape, costs)),
        _free_set(shape, costs),
        interior_start=_starts_inside(shape, costs),
        # Fewer problems do as well on a thread each.
        side_by_side_sweeps=min(sweeps, 100) if costs.sparse and hinges >= 8 else 0,
        sample_rows=_sample_rows(shape, costs),
        # A blend with the ridge does better on sparse text (Hsia, Chiang and Lin, 2018), unless
        # the columns are centred, as they are against a free bias.
        diagonal_share=1.0 if free_logistic else 0.01,
        damped_reach=_damped_reach(shape),
        float32_matrices=rough,
        # With fewer weight vectors, or quicker float64, memory bounds a product anyway.
        float32_products=costs.float32_gain > 4 and shape.batch >= 3 and shape.loss != "non-smooth",
    )


def _damped_reach(shape: LinearShape) -> float:
    """A weak penalty is as good as none where the rows are few enough to be nearly separable."""
    if not shape.l2:
        return 0.0
    few_rows = shape.n_rows < 30 * shape.order and not shape.distributed
    return 1e4 if few_rows and shape.multinomial else math.inf


def _starts_inside(shape: LinearShape, costs: LinearCosts) -> bool:
    """The augmented Lagrangian takes thousands of launches at any size, so wherever it can."""
    plain = shape.loss == "non-smooth" and shape.unit_ridge and not shape.coupled
    return plain and costs.interior


def _launch_bound(shape: LinearShape, costs: LinearCosts) -> bool:
    """Whether a device would spend a smooth fit's steps on launches and waits, not arithmetic.

    Its Hessians then cost less than the fixed part of four steps of conjugate gradients, and the
    host factorises 65,536 of their entries in about as long.
    """
    # The ridge of a free bias under a piecewise loss comes from the rows' curvature.
    summable = shape.loss == "logistic" or (shape.loss == "quadratic" and shape.unit_ridge)
    if costs.sweeps or shape.distributed or not summable:
        return False
    grams = shape.batch * (shape.order // shape.width) * costs.gram
    return grams < 4 * costs.call and shape.count * shape.order**2 <= 1 << 16


def _sample_rows(shape: LinearShape, costs: LinearCosts) -> int:
    """As many as cost two factorisations and two steps, from 8 to 32 for each weight.

    Coupled classes need fewer, since their separate factors are rough anyway.
    """
    rows = shape.n_rows * (2 * costs.factor(shape.width) + 4 * costs.product) / (costs.gram + 1)
    return int(min(max(rows, (2 if shape.coupled else 8) * shape.width), 32 * shape.width))


def _systems(shape: LinearShape, costs: LinearCosts) -> tuple[System, ...]:
    entries = shape.count * shape.order**2
    if shape.distributed:  # a round trip costs more than most products
        return ("stored Hessian",) if entries <= MAX_SENT_ENTRIES else ("diagonal CG",)
    storable = entries <= MAX_STORED_ENTRIES
    if storable and shape.order <= 60 and costs.gram < 6 * costs.product:
        return ("stored Hessian",)  # no more costly than three steps of conjugate gradients
    if (
        storable
        and shape.multinomial
        and _stored_cost(shape, costs, shape.batch, 1) < 4 * costs.call
    ):
        return ("stored Hessian",)  # within the fixed part of a few steps
    # Under the other losses few rows change their curvature, so an exact matrix is cheap to amend.
    samples = shape.loss == "logistic" and not shape.l1
    samples &= shape.batch * shape.width**2 <= MAX_STORED_ENTRIES
    # Coupled classes get a factor each, which saves work even if the sample is all the rows.
    samples &= shape.coupled or (costs.sweeps and shape.n_rows > 24 * shape.width)
    allowed: dict[System, bool] = {
        "diagonal CG": True,
        "sampled CG": samples,
        "stored Hessian": storable,
        "row products": shape.unit_ridge and not shape.multinomial,
    }
    return tuple(name for name in allowed if allowed[name])


def _dual_sweeps(shape: LinearShape, costs: LinearCosts, dual: bool | None, warm: bool) -> int:
    if not (costs.sweeps and (shape.unit_ridge or shape.one_class)):
        return 0
    if shape.loss == "non-smooth":
        # On many short rows the augmented Lagrangian alone is up to twice as quick. Not so for a
        # batch, whose problems each narrow down to their own rows after the sweeps.
        if (
            shape.batch == 1
            and shape.width <= 16
            and shape.n_rows >= 10_000
            and not shape.one_class
        ):
            return 0
        # As many as cost eight Newton steps; a sweep takes about as long as eight products.
        classes = shape.order // shape.width
        order, product = min(shape.order, min(classes, 3) * shape.n_rows), classes * costs.product
        newton_step = costs.factor(order) + 4 * (product + costs.call)
        # Wide rows can usually be separated, which takes more sweeps but suits them.
        least = 40 if shape.width > shape.n_rows else 10
        return int(min(max(newton_step / product, least), 300))
    if warm or shape.coupled:
        return 0
    # Newton's products use every thread, which outweighs the sweeps' head start from 5 ms each.
    large = shape.n_rows >= shape.width and costs.product > 5e6
    cheap_factor = costs.multiply_add * shape.width**3 < 30 * costs.product
    if large or cheap_factor:
        return 10 if dual else 0
    # On well-scaled rows these are enough to finish. Sweeps that fall behind stop early.
    return 200 if costs.product < 0.1 * shape.n_rows * shape.width else 80


def _softmax_sweeps(shape: LinearShape, costs: LinearCosts) -> tuple[int, float]:
    """It takes about 6 + reach / 2 sweeps. Newton's steps are cheap on few weights."""
    own_loss = shape.multinomial or (shape.loss == "logistic" and not shape.unit_ridge)
    several = shape.coupled or (shape.batch == 1 and costs.sparse)
    if not (costs.sweeps and shape.l2 and own_loss and several and shape.order >= 200):
        return 0, 0.0
    if shape.n_rows < 4 * shape.width:
        return 40, 40.0
    # On tall rows, Newton's method has the sampled factor, and no long vectors. A visit to a row
    # also has a fixed cost, which it takes several classes to repay.
    repaid = shape.batch >= 5 and shape.batch * costs.product > 200 * shape.n_rows
    return (20, 6.0) if repaid else (0, 0.0)


def _free_set(shape: LinearShape, costs: LinearCosts) -> FreeSetPlan:
    max_size = 1000  # whose factor takes 8 MB, and is redone for each variable that leaves
    # With few short rows it pays to take some at a time: all but `width` of them reach a bound.
    at_once = 2 * shape.width + 4 if shape.width < 16 and shape.n_rows < 600 else max_size + 1
    row_product = 5 + (0.75 if costs.sparse else 0.58) * (costs.product / shape.n_rows - 5)
    return FreeSetPlan(max_size, at_once, 10 + 2 * row_product, row_product, 1000, 1.5, 0.01)


def _plan_l1(shape: LinearShape, costs: LinearCosts) -> LinearPlan:
    # The host sweeps over a stored matrix, which takes 32 MB at this order.
    max_order = 2048
    # Sweeps over wide or very sparse columns cost less than sweeps over their matrix.
    stored = shape.order <= max_order and shape.width <= shape.n_rows
    stored &= not costs.sweeps or shape.width * shape.order < 8 * costs.product
    # On separable rows at a large C, the squared hinge is almost a linear programme, on which
    # proximal Newton needs hundreds of steps. Other fits end within these.
    at_once = shape.width <= max(512, min(shape.n_rows / 2, 1000))
    interior_after = 20 if at_once else 40 if shape.n_rows < 15_000 else math.inf
    # Each pair of classes has a block of the Hessian. A sample would miss rare sparse columns.
    samples = stored and shape.multinomial and costs.sweeps and not costs.sparse
    samples &= shape.batch >= 5 and shape.n_rows > 12 * shape.order
    return LinearPlan(
        "proximal Newton",
        _systems(shape, costs) if stored else ("diagonal CG",),
        lasso="coordinate descent" if costs.sweeps else "accelerated gradients",
        lasso_steps=200 if costs.sweeps else 80,
        # The stored matrix gives better steps, unless sparse sweeps compete with rebuilding it.
        stored_lasso_gain=1 if costs.sweeps and costs.sparse and shape.loss == "logistic" else 4,
        hessian_rows=4 * shape.order * samples,
        # So slow a subproblem has unscaled columns. The squared hinge has the interior-point solve.
        working_set_after=150 if shape.loss == "logistic" and not stored else math.inf,
        working_columns=max_order // (shape.order // shape.width),
        interior_after=interior_after if shape.loss == "quadratic" else math.inf,
        interior_columns=shape.width if at_once else 256,
    )


def centring_ratio(l1: bool) -> float:
    """With a free intercept, columns whose mean is over so many deviations are centred, in a copy.

    At 100, cancellation against the intercept takes four digits of the Hessian. Coordinate descent
    is slowed far sooner; above 1, a sparse column at most doubles its entries.
    """
    return 1.0 if l1 else 100.0


def dependence_sample(n_rows: int, n_features: int) -> int:
    """The rows in which an unpenalised fit looks for `DEPENDENT_SHARES`; none if X is too wide."""
    return min(n_rows, 2 * n_features + 200) if n_features <= min(n_rows, 2048) else 0


def sends_hessian_early(count: int, weights: int) -> bool:
    """Whether Dask's blocks add their Hessians to every loss, though the last goes unused."""
    order = weights // count
    return order <= MAX_EAGER_ORDER and count * order**2 <= MAX_SENT_ENTRIES


def is_nearly_separated(shape: LinearShape, curved_rows: float) -> bool:
    """Whether the rows with a loss are about as few as the weights, as in a linear programme.

    A slow subproblem then goes to the interior-point method at once.
    """
    return curved_rows < 3 * shape.width > shape.n_rows / 20


def _stored_cost(shape: LinearShape, costs: LinearCosts, active: float, count: int) -> float:
    """For `count` problems, with `active` times as many non-zero curvatures as there are rows."""
    grams = active * costs.gram
    # Each pair of classes has a block. A non-smooth loss leaves most of those empty.
    if shape.multinomial:
        # Steps count as a product for each class, but share the entries and take a third of that.
        grams = active * (shape.batch - 1) / 2 * (3 * costs.gram + costs.gram_call)
    return grams + count * costs.factor(shape.order)


class StepCosts(NamedTuple):
    """What each way to a Newton step costs, in steps of conjugate gradients; infinite if barred."""

    stored: float
    row_products: float
    sampled_factor: float  # without the steps that it then preconditions


def step_costs(
    plan: LinearPlan, shape: LinearShape, costs: LinearCosts, curved: np.ndarray, known_rows: int
) -> StepCosts:
    """`curved` counts each unfinished problem's non-zero curvatures.

    The products of `known_rows` rows are at hand from earlier steps.
    """
    active = curved.sum() / shape.n_rows
    step = 2 * active * costs.product + shape.batch * (shape.n_rows + 20 * shape.width) + costs.call
    stored = _stored_cost(shape, costs, active, len(curved))

    share = min(plan.sample_rows / shape.n_rows, 1)
    sampled = active * (share * costs.gram + costs.gram_call + costs.factor(shape.width))

    orders = curved * (0.6 if shape.coupled else 1.0)  # a row's first class is not an unknown
    rows = min(orders.sum(), shape.n_rows)
    # The products serve about four steps, and a twentieth of the rows are new in each.
    products = costs.row_product * rows * max(rows - known_rows, 0.05 * rows) / 4
    by_rows = costs.factor(orders) + products + (3 + len(curved) / 4) * costs.call + 2 * step
    if orders.max() > plan.max_product_rows:
        by_rows = math.inf

    def price(system: System, reads: float) -> float:
        if system not in plan.systems or reads == math.inf:
            return math.inf
        # Without that alternative, whatever is allowed must look cheap beside it.
        return reads / step * (1 if "diagonal CG" in plan.systems else 1e-9)

    return StepCosts(
        price("stored Hessian", stored),
        price("row products", by_rows),
        price("sampled CG", sampled),
    )
