"""One adapter for each library. `prepare(workload)` returns a function that runs it once and returns a `Sample`."""
