root: README
subtrees:
  - caption: Jobs
    entries:
      - file: docs/install
      - file: docs/gpu
      - file: docs/accel
      - file: docs/heads
      - file: docs/large-data
      - file: docs/deploy
      - file: docs/dask
      - file: docs/resources
      - file: examples/README
        entries:
          - glob: examples/*
  - caption: Reference
    entries:
      - file: docs/api
      - file: docs/estimators
      - file: docs/lssvm
      - file: docs/linear
      - file: docs/search
      - file: docs/backends
      - file: docs/scikit-learn
      - file: docs/formats
      - file: docs/compression
      - file: docs/cli
      - file: docs/plotting
      - file: docs/performance
      - file: CHANGELOG
  - caption: Internals
    entries:
      - file: docs/architecture
      - file: docs/solvers
      - file: docs/cuda
      - file: docs/benchmarks
