"""The benchmarks behind `awq bench`. Each gives rows of figures, and times any peer in the same run."""
