"""The published tables, the most important first. Their cases are those of the bench_*.py files."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil

import benchmarks

from ..bench_heads import WRAPPED
from ..bench_search import OVER_OURS
from ..bench_sweep import FITS, WIDE, Draw
from ..harness import Case, Settings
from ..harness.session import Limits
from .results import Column, Result, Table

N_SHAPES = 24
# Finding scikit-learn's settings takes long here, and it is far behind.
SLOW_SEARCH = "multinomial fit sms-spam:sparse l1"
# A peer runs until it is `lead` times behind. Past `cap` seconds, `least_lead` times is enough.
USUAL = Limits(cap=30, behind=1.02, lead=20, repeat_for=0.3)
TITLES = {
    "fashion10:10000": "Fashion-MNIST, 10 classes",
    "fashion2:20000": "Fashion-MNIST, 2 classes",
}


def limits(**changes: float) -> Limits:
    return dataclasses.replace(USUAL, **changes)


def standing_cases() -> dict[str, Case]:
    """Every case on the CPU, by its group and name."""
    settings = Settings("cpu", "float64", None, (), benchmarks.ROOT, small=False)
    names = [m.name for m in pkgutil.iter_modules(benchmarks.__path__)]
    modules = [importlib.import_module(f"benchmarks.{n}") for n in names if n.startswith("bench_")]
    tests = [test for m in modules for name, test in vars(m).items() if name.startswith("test_")]
    cases = [case for test in tests for case in test.cases(settings) if case.device == "cpu"]
    return {f"{case.group} {case.name}": case for case in cases}


STANDING = standing_cases()


def row(*names: str | None, ceilings: bool = True) -> list[Case | None]:
    return [name and published(STANDING[name], ceilings) for name in names]


def published(case: Case, ceilings: bool) -> Case:
    """Without the contenders that the page does not need."""
    peers = [p for p in case.peers if not (p == "sklearn" and "sklearn-4GB" in case.peers)]
    return dataclasses.replace(case, peers=tuple(peers), ceilings=case.ceilings * ceilings)


def fits() -> Table:
    job, sets = "SVC fits", ["skin", "cod-rna", "ijcnn1-12", "letter", "a9a", *TITLES]
    return Table(
        "fits",
        "Data",
        [Column("C=1", job=job), Column("C=10", case=1, job=job)],
        {TITLES.get(data, data): row(f"fit {data} C1", f"fit {data} C10") for data in sets},
        limits(lead=40, cap=5, least_lead=8),
    )


def prediction() -> Table:
    sets = {
        "skin (3)": ("skin", "narrow"),
        "cod-rna (8)": ("cod-rna", "narrow"),
        "ijcnn1-12 (12)": ("ijcnn1-12", "narrow"),
        "letter (16)": ("letter", "narrow"),
        "generated (64)": ("10000x64", "narrow"),
        "a9a (123)": ("a9a", "wide"),
        "generated (256)": ("6000x256", None),
        "embeddings, 20 classes (768)": ("embeddings-4000x768:20", None),
    } | {f"{title} (784)": (data, "wide") for data, title in TITLES.items()}
    job = "Labels of large batches"
    columns = [
        Column("`predict`, float32", job=job),
        Column("Over GEMM", lambda result: result.against("gemm")),
        Column("`predict`, float64", case=1, job=job),
        Column("Over GEMM", lambda result: result.against("gemm"), case=1),
        Column("`decision_function`", case=2, job="Decision values"),
    ]
    rows = {
        label: row(f"predict {data} float32", f"predict {data} float64")
        + row(width and f"decision_function {width} {data}", ceilings=False)
        for label, (data, width) in sets.items()
    }
    return Table("prediction", "Data (features)", columns, rows, limits(lead=100))


def heads(name: str, job: str, sets: dict[str, str]) -> Table:
    kinds = {"SVR targets": "`SVR`", "SVC labels": "multilabel", "SVC classes": "one-vs-rest"}
    columns = [
        Column("Fit", job=job),
        Column("Fit, against wrapping ours", lambda result: result.against(WRAPPED)),
        Column("Scoring, against wrapping ours", lambda result: result.against(WRAPPED), case=1),
        Column("Model's size over X's", lambda result: result.figure("model over X", "{:.1f}")),
    ]
    rows = {
        f"{title}, {head}": row(f"heads fit {kind} {data}", f"heads predict {kind} {data}")
        for data, title in sets.items()
        for kind, head in kinds.items()
    }
    return Table(name, "Embeddings, head", columns, rows, limits(lead=100))


def describe(draw: Draw) -> str:
    parts = [f"`{draw.estimator}`", draw.kernel, f"{draw.rows:,} x {draw.features:,}"]
    parts += ["sparse"] * draw.sparse + [f"{draw.classes} classes"] * (draw.classes > 2)
    return ", ".join(parts + [f"C={draw.C:g}"] * (draw.estimator not in ("NuSVC", "OneClassSVM")))


def listed(name: str, job: str, rows: dict[str, str], bounds: Limits, *more: Column) -> Table:
    """A table with one case in each row."""
    columns = [Column("Time", job=job), *more]
    return Table(name, "Case", columns, {label: row(key) for label, key in rows.items()}, bounds)


def shapes() -> Table:
    rows = {describe(draw): f"sweep fit {draw}" for draw in FITS[:N_SHAPES]}
    bounds = limits(lead=30, cap=2, least_lead=5.5)
    return dataclasses.replace(listed("shapes", "Fits at random shapes", rows, bounds), worst=4)


def linear() -> Table:
    losses = {"squared_hinge": "Squared hinge", "hinge": "Hinge", "l1_squared_hinge": "L1 SVM"}
    penalties = {"l2": "Logistic", "l1": "L1 logistic", "elastic": "Elastic net"}
    columns = [
        Column(header, case=i, job="Linear SVMs" if key in losses else "Logistic regression")
        for i, (key, header) in enumerate((losses | penalties).items())
    ]
    rows = {}
    for data in "a9a:sparse", "w8a:sparse", "news4:sparse", "sms-spam:sparse", "cod-rna", "letter":
        names = [f"linear fit {data} {loss}" for loss in losses]
        names += [f"multinomial fit {data} {penalty}" for penalty in penalties]
        wanted = (name if name in STANDING and name != SLOW_SEARCH else None for name in names)
        rows[data.replace(":", ", ")] = row(*wanted)
    return Table("linear", "Data", columns, rows, limits(lead=20, repeat_for=0.2))


def parquet() -> Table:
    columns = [
        Column("Time"),
        Column("Peak memory", lambda result: result.figure("peak MB", "{} MB")),
        Column("Reading alone", lambda result: result.time("reading")),
        Column("Computing alone", lambda result: result.time("computing")),
        Column("Share of the slower's rate", lambda result: result.share("reading", "computing")),
    ]
    models = {"linear": "linear", "RBF, 400 vectors": "small RBF", "RBF, 1,900 vectors": "RBF"}
    rows = {label: row(f"parquet {name}") for label, name in models.items()}
    return Table("parquet", "Model", columns, rows, limits(repeat_for=0.5))


def compression() -> Table:
    columns = [
        Column("`predict`"),
        Column("Against the whole model", lambda result: result.against("original")),
        Column("Test labels kept", lambda result: result.figure("agreement", "{:.2%}")),
    ]
    rows = {"a9a, to a tenth of its vectors": row("compress predict a9a")}
    return Table("compression", "Model", columns, rows, USUAL)


MEMORY = Column("Extra memory (the peer's)", Result.memory)
KERNELS = {
    "`SVR`, cadata": "family fit SVR cadata:scaled",
    "`NuSVR`, abalone": "family fit NuSVR abalone",
    "`NuSVC`, letter": "family fit NuSVC letter",
    "`NuSVC`, overlapping classes, 5,000 x 2": "hard NuSVC overlap-5000x2:2",
    "`OneClassSVM`, letter": "family fit OneClassSVM letter",
    "`SVC`, sparse, a9a": "sparse fit SVC a9a:sparse",
    "`SVC`, sparse, news4": "sparse fit SVC news4:sparse",
    "`SVC`, 10,000 x 64": "generated 10000x64 C1",
    "`SVC`, 3,000 x 300, C=10": "hard SVC 3000x300 C10",
} | {describe(draw): f"wide fit {draw}" for draw in WIDE}
CLASSES = {
    "`SVC.fit`, 10,000 x 384, 1,000 classes": "1000 classes fit",
    "Its `predict` of 10,000 rows": "1000 classes predict",
    "Its fit with `probability=True`": "1000 classes probabilities",
    "`LinearSVC`, sparse text, 100 classes": "many classes 10000x50000:100 topics squared_hinge",
    "Crammer-Singer, 200 classes": "many classes embeddings-4000x384:200 crammer_singer",
}
LSSVM = {
    "Exact, 10,000 x 32": "lssvm fit 10000x32",
    "50 targets, 3,000 x 384": "lssvm targets 50 targets",
    "500 targets, 3,000 x 384": "lssvm targets 500 targets",
    "2,000 centres, 50,000 x 16": "lssvm centres 50000x16",
    "Leave-one-out, 800 centres, 8,000 x 384": "search loo 800 centres",
}
SEARCH = {name: f"search {name}" for name in ("svmguide1", "segment")}
LOOP = Column("Against `GridSearchCV` over our `SVC`", lambda result: result.against(OVER_OURS))
SMALL = {"Fit, iris": "tiny iris fit"} | {
    f"One row, {name}": f"tiny {name} one row" for name in ("iris", "letter", "a9a")
}
COMMAND = {
    "`train`, a9a": "command train a9a",
    "`predict`, a9a": "command predict a9a",
    "`predict`, 270 rows": "command small predict",
    "`predict`, a saved Pipeline, letter": "command pipeline letter",
    "`scale`, a9a": "command scale a9a",
}
ACCEL = {
    "Only the import": "accel start-up",
    "1,000 fits of 75 rows": "accel tiny fits",
    "One fit of 15,000 x 20": "accel large fit",
}
PLAIN = Column("Without it", lambda result: result.time("sklearn"))
GRADIENTS = {
    "RBF, 10,000 x 16": "gradients rbf 10000x16, 1 columns",
    "RBF, 10,000 x 256, 10 columns": "gradients rbf 10000x256, 10 columns",
    "Laplacian, 5,000 x 16": "gradients laplacian 5000x16, 1 columns",
}
WIDTHS = {"sentences": "real, 384", "embeddings-6000x384": "384", "embeddings-6000x2048": "2,048"}

TABLES = [
    fits(),
    prediction(),
    listed("kernels", "Other kernel fits", KERNELS, limits(cap=3, least_lead=8)),
    shapes(),
    heads("heads", "50 outputs", {"embeddings-6000x768": "768"}),
    listed("classes", "Many classes", CLASSES, limits(lead=12, cap=60), MEMORY),
    listed("lssvm", "LS-SVM", LSSVM, limits(lead=5)),
    listed("search", "Grid search", SEARCH, limits(lead=25), LOOP),
    parquet(),
    linear(),
    listed("small", "Small calls", SMALL, USUAL),
    listed("command", "The command", COMMAND, limits(lead=12, repeat_for=0.5)),
    listed("accel", "Scripts under accel", ACCEL, limits(repeat_for=1.5), PLAIN),
    listed("gradients", "Gradients", GRADIENTS, limits(lead=100), MEMORY),
    compression(),
    heads("embeddings", "Heads on other embeddings", WIDTHS),
]
