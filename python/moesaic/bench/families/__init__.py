"""One module a family, each with its workloads, `cuda_cases()` and `cpu_cases()`."""
