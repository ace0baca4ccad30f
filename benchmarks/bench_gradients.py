"""`kernel_matmul` and its gradients by X, Y, V and gamma, against plain PyTorch, which stores K."""

from .harness import OURS, Case, Job, compare


def gradient_job(contender, settings, kernel, n_rows, n_features, n_columns):
    import torch

    torch.manual_seed(0)
    n_rows, options = settings.size(n_rows), {"device": settings.device, "requires_grad": True}
    X, Y, V = (torch.randn(n_rows, n, **options) for n in (n_features, n_features, n_columns))
    gamma = torch.tensor(1 / n_features, **options)

    def product():
        if contender == OURS:
            from gpusvm import kernel_matmul

            return kernel_matmul(X, Y, V, kernel=kernel, gamma=gamma)
        if kernel == "laplacian":
            return torch.exp(-gamma * torch.cdist(X, Y, p=1)) @ V
        norms = X.square().sum(1, keepdim=True) + Y.square().sum(1)
        return torch.exp(-gamma * torch.addmm(norms, X, Y.T, alpha=-2)) @ V

    return Job(
        lambda: torch.autograd.grad(product().square().mean(), (X, Y, V, gamma)),
        lambda found: {"gamma's gradient": f"{found[3].item():.5g}"},
    )


test_gradients = compare(
    [
        Case(
            "gradients",
            "{} {}x{}, {} columns".format(*shape),
            gradient_job,
            shape,
            peers=("torch",),
            dtype="float32",
        )
        for shape in [
            ("rbf", 10_000, 16, 1),
            ("rbf", 10_000, 256, 10),
            ("laplacian", 5_000, 16, 1),
        ]
    ]
)
