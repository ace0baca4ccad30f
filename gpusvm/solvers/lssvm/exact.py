from .plan import LssvmOptions as Settings  # noqa: F401
