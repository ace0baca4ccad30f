"""Solvers of the least-squares SVM's bordered system.

With ``H = K + diag(ridge)`` and ``ridge = 1 / (C w)``, the system is ``H a + b = y`` with
``sum(a) = 0`` (Suykens and Vandewalle, 1999). Each column of y is one class or target.
`plan` chooses among the methods, and the other modules carry them out.
"""
